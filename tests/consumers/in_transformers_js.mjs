// Runs folders in transformers.js. It prints JSON. Node must start in the folder that holds node_modules.
import fs from "node:fs";
import { createRequire } from "node:module";
import path from "node:path";

const js = createRequire(path.join(process.cwd(), "any.js"))("@huggingface/transformers");
js.env.allowRemoteModels = false;

const CLASSES = {
  causal: js.AutoModelForCausalLM,
  text: js.AutoModelForSeq2SeqLM,
  sound: js.AutoModelForSpeechSeq2Seq,
  picture: js.AutoModelForVision2Seq,
  classifier: js.AutoModelForImageClassification,
};

async function inputsOf({ folder, kind, texts, picture, sound }) {
  if (picture) {
    return (await js.AutoImageProcessor.from_pretrained(folder))(await js.RawImage.read(picture));
  }
  if (sound) {
    return (await js.AutoFeatureExtractor.from_pretrained(folder))(Float32Array.from(sound));
  }
  const tokenizer = await js.AutoTokenizer.from_pretrained(folder);
  tokenizer.padding_side = kind === "causal" ? "left" : "right";
  return tokenizer(texts, { padding: true });
}

class Recorder extends js.LogitsProcessor {
  steps = [];

  _call(_, logits) {
    this.steps.push(logits.tolist());
    return logits;
  }
}

async function run(given) {
  if (given.kind === "embedder") {
    const embed = await js.pipeline("feature-extraction", given.folder);
    return { values: (await embed(given.texts, { pooling: "cls", normalize: true })).tolist() };
  }
  const model = await CLASSES[given.kind].from_pretrained(given.folder);
  const inputs = await inputsOf(given);
  if (given.kind === "classifier") {
    return { values: (await model(inputs)).logits.tolist() };
  }
  const recorder = new Recorder();
  const logits_processor = new js.LogitsProcessorList();
  logits_processor.push(recorder);
  await model.generate({ ...inputs, max_new_tokens: given.steps, do_sample: false, logits_processor });
  return { steps: recorder.steps };
}

const results = {};
for (const [name, given] of Object.entries(JSON.parse(fs.readFileSync(0, "utf8")))) {
  results[name] = await run(given);
}
console.log(JSON.stringify(results));

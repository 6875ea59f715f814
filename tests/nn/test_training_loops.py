"""A student in the training loops of other libraries."""

import copy
import gc
import subprocess
import sys

import pytest
import timm
import torch
from helpers import Net, batches, conv, images, snr, unit
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import fxquant as fq

pytestmark = pytest.mark.slow


def demanding_model():
    """It has a frozen layer, a pruned layer, BatchNorms and a gradient checkpoint."""
    torch.manual_seed(0)
    parts = {"stem": unit(3, 4).requires_grad_(False), "body": unit(4, 4), "head": conv(4)}
    prune.l1_unstructured(parts["body"][0], "weight", 0.5)
    model = Net(lambda self, x: self.head(checkpoint(self.body, self.stem(x), use_reentrant=False)), **parts)
    torch.optim.swa_utils.update_bn(batches(4, 16), model)
    return model


def live_student(model):
    student = fq.quantize(model, images(), batches(), min_snr_db=None)
    fq.nn.live_norms(student)
    return student.train()


def test_lightning_trains_averages_and_restores_a_student(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Task(lightning.LightningModule):
        def __init__(self, student):
            super().__init__()
            self.student = student

        def training_step(self, batch, _):
            return (self.student(batch[0]) - batch[1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-4)

    model, x = demanding_model(), images(64)
    student = live_student(model)
    start = copy.deepcopy(student)
    data = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, model(x).detach()), 32)
    averaging = lightning.callbacks.StochasticWeightAveraging(1e-4, swa_epoch_start=2, annealing_epochs=1, device=None)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=3, callbacks=averaging, default_root_dir=tmp_path, **quiet
    )
    trainer.fit(Task(student), data)
    assert snr(model, student.eval(), x) > 18 and not torch.equal(student(x), start.eval()(x))
    trainer.save_checkpoint(tmp_path / "last.ckpt", weights_only=True)
    Task.load_from_checkpoint(tmp_path / "last.ckpt", student=start)
    assert torch.equal(start.eval()(x), student(x))


def train_as_a_rank(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    student = torch.load(f"{folder}/student.pt", weights_only=False)
    parallel = nn.parallel.DistributedDataParallel(student)
    optimizer = torch.optim.Adam(parallel.parameters(), 1e-3)
    torch.manual_seed(rank)
    for x in batches(3):
        optimizer.zero_grad()
        parallel(x).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        torch.save(parallel.eval()(torch.ones(2, 3, 8, 8)), f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


def test_two_ranks_end_with_the_same_student(tmp_path):
    student = live_student(demanding_model())
    torch.save(student, tmp_path / "student.pt")
    program = f"import sys; sys.path[:0] = {sys.path!r}; from {__name__} import train_as_a_rank; train_as_a_rank"
    ranks = [subprocess.Popen([sys.executable, "-c", f"{program}({rank}, {str(tmp_path)!r})"]) for rank in range(2)]
    try:
        assert [each.wait(300) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert torch.equal(first, second) and not torch.equal(first, student.eval()(torch.ones(2, 3, 8, 8)))


def test_a_compiled_student_trains_as_the_eager_one_does():
    eager, x = live_student(demanding_model()), images(8)
    student = copy.deepcopy(eager)
    for each in (eager, torch.compile(student, backend="aot_eager", fullgraph=True)):
        each(x).square().mean().backward()
    gradients = ([x.grad for x in each.parameters() if x.requires_grad] for each in (eager, student))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)
    assert student.get_buffer("body.0.norm.num_batches_tracked") > eager.get_buffer("stem.0.norm.num_batches_tracked")


def timm_model():
    model = timm.models.VisionTransformer(16, 4, embed_dim=16, depth=2, num_heads=2, num_classes=4)
    return model, model.set_grad_checkpointing, {"x": images(4, 16)}


def transformers_model(kind, task):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=32, **sizes)
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    return model, model.gradient_checkpointing_enable, {"input_ids": torch.randint(32, (4, 12))}


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize(
    "build",
    [
        timm_model,
        lambda: transformers_model("bert", "SequenceClassification"),
        lambda: transformers_model("llama", "CausalLM"),
    ],
    ids=["timm", "bert", "llama"],
)
def test_a_librarys_switch_for_gradient_checkpoints_reaches_the_student(build):
    model, switch_on, inputs = build()
    switch_on()
    student = fq.quantize(model.eval(), inputs, None, "w8a8-dynamic", min_snr_db=None)
    gc.collect()  # The handles of transformers' hooks now refer to modules that are gone.
    student = copy.deepcopy(student).train()
    student(**inputs)  # A language model checks its Python at the first call.
    calls = []
    layers = [module for module in student.modules() if isinstance(module, fq.nn.QuantLayer)]
    layers[2].register_forward_pre_hook(lambda *_: calls.append(1))
    result = student(**inputs)
    getattr(result, "logits", result).sum().backward()
    assert len(calls) == 2 and layers[2].weight.grad.any()

"""The public calls, with the model on CUDA."""

import copy
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import Net, OnnxModel, batches, conv, images, small_resnet, snr, unit
from torch import nn

import fxquant as fq
from fxquant.graph.trees import map_tensors
from fxquant.running.cache import Cache, SpillList

CUDA = "cuda"
PRECISIONS = ["w8a8", "w4a8", "w2a4", "w8a16", "w4g16", "w8a8-dynamic", "w8a8-dynamic-token", "fp8_e4m3", "hif8"]


def on_cuda(item):
    return map_tensors(lambda x: x.to(CUDA), item)


def decibels(exact, other):
    exact, other = exact.detach().double().cpu(), other.detach().double().cpu()
    return float(20 * torch.log10(exact.norm() / (exact - other).norm().clamp(min=1e-30)))


def mixed_net():
    """It is wide enough for cuDNN to choose TF32."""
    convs = [unit(3, 32), unit(32, 32, groups=32), unit(32, 64, nn.SiLU), nn.ConvTranspose2d(64, 32, 2, 2), nn.ReLU()]
    head = [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 64), nn.GELU(), nn.Linear(64, 10)]
    model = nn.Sequential(*convs, *head)
    torch.optim.swa_utils.update_bn(batches(), model)
    for layer in (model[3], model[7], model[9]):
        nn.init.zeros_(layer.bias)  # The biases would drown what depends on the input.
    return model.eval()


def cuda_student(model=None, precision="w8a8", **options):
    model = (model or mixed_net()).to(CUDA)
    return model, fq.quantize(model, images().to(CUDA), batches(), precision, **options)


def assert_all_on_cuda(student):
    assert {x.device.type for x in (*student.parameters(), *student.buffers())} == {CUDA}


@pytest.fixture
def default_tf32():
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_student_is_as_good_as_one_from_the_cpu_and_survives_saving(precision, tmp_path):
    model, data, x = mixed_net(), batches(), images(64)
    from_cpu = snr(model, fq.quantize(model, x[:2], data, precision, min_snr_db=None), x)
    model, x = model.to(CUDA), x.to(CUDA)
    student = fq.quantize(model, x[:2], on_cuda(data), precision, min_snr_db=None)
    assert_all_on_cuda(student)
    assert snr(model, student, x) > from_cpu - 2
    assert fq.report(model, student, data).output_snr_db > from_cpu - 4

    path = fq.save(student, tmp_path / "student.safetensors")
    assert torch.equal(fq.load(model, x[:2], path)(x), student(x))
    assert decibels(student(x), fq.load(model.cpu(), x[:2].cpu(), path)(x.cpu())) > from_cpu


@pytest.mark.parametrize("precision", ["w8a8", "w4a4", "w4g16", "fp8_e4m3"])
def test_a_thorough_student_is_no_worse(precision, tmp_path):
    (model, student), data, x = cuda_student(precision=precision), batches(), images(64).to(CUDA)
    better = fq.distill(model, student, data, "thorough", steps=8, checkpoint=tmp_path)
    resumed = fq.distill(model, student, data, "thorough", steps=8, checkpoint=tmp_path)
    assert snr(model, better, x) > snr(model, student, x) - 1
    assert torch.equal(better(x), resumed(x))


@pytest.mark.parametrize(
    "options",
    [
        {"ranges": "minmax", "solver": "nearest"},
        {"ranges": "percentile", "solver": "gptq"},
        {"ranges": "ifmr", "solver": "arq"},
        {"solver": "annealing", "target": "qnn"},
        {"precision": "w4a4", "min_snr_db": 25},
        {"target": "litert"},
        {"target": "tensorrt"},
        {"target": "executorch"},
        {"target": "ascend"},
    ],
    ids=str,
)
def test_each_method_and_target(options):
    model, student = cuda_student(**options)
    assert_all_on_cuda(student)
    assert snr(model, student, images(16).to(CUDA)) > 20


def test_without_data():
    model, x = small_resnet().to(CUDA), images().to(CUDA)
    assert snr(model, fq.quantize(model, x, None), x) > 10
    assert snr(model, fq.quantize(model, x, None, "w8a8-dynamic"), x) > 20


def test_choosing_precisions_and_looking(tmp_path):
    (model, student), x = cuda_student(), images().to(CUDA)
    assert fq.choose_precisions(model, x, batches(), bits=5)
    fq.report(model, student, batches()).save(tmp_path / "report.html")
    assert str(fq.diff(fq.capture(model, x), student))


@pytest.mark.parametrize("matmul_precision", ["highest", "high"])
def test_tf32_fails_no_check_and_is_left_as_it_was(matmul_precision, default_tf32):
    torch.set_float32_matmul_precision(matmul_precision)
    model, x = mixed_net().to(CUDA), images(64, 32).to(CUDA)
    assert snr(model, fq.fold_batchnorm(model, x), x) > 100
    assert snr(model, fq.quantize(model, x, [x], "w8a16"), x) > 35
    assert torch.get_float32_matmul_precision() == matmul_precision and torch.backends.cudnn.allow_tf32


def test_a_student_gives_the_codes_that_it_gives_on_the_cpu():
    _, student = cuda_student(nn.Sequential(unit(3, 64), unit(64, 64), unit(64, 64), conv(64, 64)).eval())
    x = images(32, 32)
    on_cpu = copy.deepcopy(student).cpu()
    assert torch.isclose(student(x.to(CUDA)).cpu(), on_cpu(x), rtol=1e-4, atol=1e-5).float().mean() > 0.999
    assert decibels(on_cpu(x[0:1]), student(x[0:1].to(CUDA))) > 50


@pytest.mark.parametrize("precision", ["w8a8", "w4g16", "w8a8-dynamic"])
def test_an_onnx_file_equals_the_student(precision, tmp_path):
    (_, student), x = cuda_student(precision=precision), images(8).to(CUDA)
    file = OnnxModel(fq.export_onnx(student, x, tmp_path / "model.onnx"))
    assert decibels(student(x), file(x.cpu())[0]) > 40
    assert_all_on_cuda(student)


def test_torchs_own_files(tmp_path):
    (_, student), x = cuda_student(), images(8).to(CUDA)
    script = torch.jit.load(fq.export_torchscript(student, x, tmp_path / "model.pt"))
    program = torch.export.load(fq.export_program(student, x, tmp_path / "model.pt2")).module()
    assert decibels(student(x), script(x.cpu())) > 35
    assert decibels(student(x), program(x.cpu())) > 35


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_model_in_half_precision(dtype, tmp_path):
    model, x = mixed_net().to(CUDA, dtype), images(8).to(CUDA, dtype)
    student = fq.distill(model, fq.quantize(model, x, batches()), batches(), steps=2)
    assert student(x).dtype == dtype and snr(model, student, x) > 20
    assert torch.equal(fq.load(model, x, fq.save(student, tmp_path / "student.safetensors"))(x), student(x))
    fq.export_onnx(student, x, tmp_path / "model.onnx")


def test_quantizing_sets_autocast_aside():
    model, x, data = mixed_net().to(CUDA), images().to(CUDA), batches()
    with torch.autocast(CUDA):
        student = fq.quantize(model, x, data)
    assert decibels(fq.quantize(model, x, data)(x), student(x)) > 60


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small", "efficientnet_b0", "convnext_tiny"])
def test_real_convnets(name, tmp_path):
    import torchvision

    model, data = torchvision.models.get_model(name).to(CUDA), batches(2, 16, size=64)
    torch.optim.swa_utils.update_bn(data, model, CUDA)
    x = data[0][:2].to(CUDA)
    student = fq.quantize(model.eval(), x, data, min_snr_db=None)
    assert snr(model, student, x) > 5
    assert torch.equal(fq.load(model, x, fq.save(student, tmp_path / "student.safetensors"))(x), student(x))


def test_a_vision_transformer(tmp_path):
    from timm.models import VisionTransformer

    model = VisionTransformer(32, 8, num_classes=10, embed_dim=64, depth=2, num_heads=2).to(CUDA).eval()
    x, data = images(4, 32).to(CUDA), batches(size=32)
    student = fq.distill(model, fq.quantize(model, x, data), data, steps=2)
    assert snr(model, student, x) > 20
    assert decibels(student(x), OnnxModel(fq.export_onnx(student, x, tmp_path / "model.onnx"))(x.cpu())[0]) > 30


@pytest.mark.parametrize(
    ("precision", "dtype"), [("w4g16", torch.float32), ("w8a8-dynamic", torch.float32), ("w8a8", torch.bfloat16)]
)
def test_a_language_model(precision, dtype, tmp_path):
    from text_models import llama, token_batches

    model, data = llama().to(CUDA, dtype), token_batches(use_cache=False)
    example = on_cuda(data[0])
    student = fq.load(model, example, fq.save(fq.quantize(model, example, data, precision), tmp_path / "student"))
    assert decibels(model(**example).logits, student(**example).logits) > 10
    assert student.generate(example["input_ids"][:2], max_new_tokens=3, min_new_tokens=3).shape == (2, 15)
    assert str(fq.report(model, student, data))
    fq.export_onnx(student, example, tmp_path / "model.onnx", kv_cache=True)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_gets_gradients(kind, tmp_path):
    layers = {"first": nn.Linear(16, 32), "rnn": kind(32, 48, 2, batch_first=True), "head": nn.Linear(48, 5)}
    model = Net(lambda self, x: self.head(self.rnn(self.first(x).relu())[0]), **layers).to(CUDA).eval()
    x = torch.randn(32, 6, 16, device=CUDA)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "RNN module weights")
        student = fq.distill(model, fq.quantize(model, x[:2], x), x, steps=2)
        assert snr(model, student, x) > 25
        # In eval mode, torch itself refuses the backward pass of a float RNN.
        for training in [True] if kind is nn.RNN else [True, False]:
            student.train(training).zero_grad()
            student(x).square().sum().backward()
            weights = [weight for name, weight in student.named_parameters() if name.endswith("weight_hh_l0")]
            assert weights and all(weight.grad.abs().sum() > 0 for weight in weights)
    student.eval()
    assert torch.equal(fq.load(model, x[:2], fq.save(student, tmp_path / "student.safetensors"))(x), student(x))
    fq.export_onnx(student, x[:2], tmp_path / "model.onnx")


@pytest.mark.parametrize("autocast", [None, torch.float16, torch.bfloat16], ids=str)
def test_training_lowers_the_loss(autocast):
    _, student = cuda_student(precision="w4a4")
    x, labels = images(16).to(CUDA), torch.arange(16, device=CUDA) % 10
    optimizer, losses = torch.optim.Adam(student.train().parameters(), 1e-3), []
    for _ in range(30):
        optimizer.zero_grad()
        with torch.autocast(CUDA, autocast, enabled=autocast is not None):
            loss = F.cross_entropy(student(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.98 * losses[0]


@pytest.mark.parametrize("precision", ["w8a8", "w4a4", "w4g16", "w8a8-dynamic", "fp8_e4m3"])
def test_a_training_step_never_waits_for_the_host_and_so_fits_a_cuda_graph(precision):
    (_, student), x = cuda_student(precision=precision), images(16).to(CUDA)
    eager = copy.deepcopy(student).train()
    graphed = torch.cuda.make_graphed_callables(student.train(), (x.clone(),), allow_unused_input=True)
    x = images(16).to(CUDA)
    for each in (eager, graphed):
        each(x).square().sum().backward()
    for ours, theirs in zip(graphed.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-2, atol=1e-3)


def test_a_student_compiles():
    (_, student), x = cuda_student(nn.Sequential(unit(3, 8), conv(8, 8)).eval()), images().to(CUDA)
    assert decibels(student(x), torch.compile(student, backend="aot_eager", fullgraph=True)(x)) > 50


def test_a_cache_fills_a_share_of_the_gpu_and_then_spills():
    item = torch.randn(1 << 22, device=CUDA)
    torch.cuda.empty_cache()
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((before + 14 * item.nbytes) / total)
    try:
        cache = Cache()
        stored = SpillList(cache, (item + number for number in range(20)))
        assert torch.cuda.memory_allocated() - before == 3 * item.nbytes
        assert all(torch.equal(x, item + number) for number, x in enumerate(stored))
        cache.close()
        assert torch.cuda.memory_allocated() == before
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(("backend", "ranks"), [("gloo", 2), ("nccl", max(1, torch.cuda.device_count()))])
def test_ranks_end_with_one_student(backend, ranks, tmp_path):
    script = f"""
import torch, torch.distributed as dist, fxquant as fq
from fxquant.graph.devices import own_device
from helpers import batches, images, small_resnet
device = own_device("cuda")
dist.init_process_group("{backend}")
torch.manual_seed(0)
model, x, data = small_resnet().to(device), images().to(device), batches()
student = fq.distill(model, fq.quantize(model, x, data), data, steps=2)
outputs = [None] * {ranks}
dist.all_gather_object(outputs, student(x).tolist())
assert all(y == outputs[0] for y in outputs)
torch.nn.parallel.DistributedDataParallel(student.train())(x).sum().backward()
dist.destroy_process_group()
"""
    (tmp_path / "script.py").write_text(script)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, f"--nproc-per-node={ranks}", tmp_path / "script.py"], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()

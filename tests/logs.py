"""Made-up runs, and the ways in which tools print them."""

import json
import math
import random
from types import SimpleNamespace

from gradwire.doctor import diagnosis
from gradwire.doctor.reading import assembly, converting
from gradwire.doctor.reading.sources import Log

CHANCE = math.log(10)
EPOCHS, BATCHES = 12, 6


def examine(text, classes=None):
    source = Log("log", converting.json_as_lines(text.encode()))
    return [diagnosis.diagnose(run, classes) for run in assembly.read(source)]


def faults(found):
    return {f.code for one in found for f in one.findings if f.severity != "note"}


def _learning(t):
    return 0.25 + (CHANCE - 0.25) * math.exp(-6 * t)


#: The training loss at each share of the run.
COURSES = {
    "healthy": _learning,
    "spike": lambda t: 6.0 if 0.49 < t < 0.53 else _learning(t),
    "plateau": lambda t: _learning(min(1.0, 4 * t)),
    "stuck_at_chance": lambda t: CHANCE,
    "late_start": lambda t: CHANCE if t < 0.5 else _learning(2 * (t - 0.5)),
    "diverged": lambda t: _learning(t) if t < 0.7 else 40 * (t - 0.6),
    "nan": lambda t: _learning(t) if t < 0.6 else math.nan,
    "collapse": lambda t: _learning(t) if t < 0.65 else CHANCE,
    "overfitting": lambda t: 0.02 + CHANCE * math.exp(-6 * t),
    "slowdown": _learning,
}


def _accuracy(loss):
    return 0.1 if not loss < CHANCE else 0.1 + 0.89 * (1 - loss / CHANCE)


def epochs(course, seed=0):
    """For each epoch: its batches' readings, and those of its end."""
    draw = random.Random(seed)
    for epoch in range(EPOCHS):
        batches = []
        for batch in range(1, BATCHES + 1):
            t = (epoch * BATCHES + batch - 1) / (EPOCHS * BATCHES - 1)
            level = COURSES[course](t)
            loss = level * (1 + draw.gauss(0, 0.001 if level == CHANCE else 0.03))
            speed = (400 if course == "slowdown" and t > 0.6 else 1000) * draw.uniform(0.95, 1.05)
            step = (epoch * BATCHES + batch) * 100
            batches.append(
                SimpleNamespace(
                    e=epoch,
                    b=batch * 100,
                    s=step,
                    loss=loss,
                    ppl=math.exp(loss),
                    acc=_accuracy(level) + draw.gauss(0, 0.003),
                    speed=speed,
                    dt=128 / speed,
                    clock=f"{10 + step // 3600}:{step // 60 % 60:02}:{step % 60:02}",
                )
            )
        held = level if level == CHANCE else level + 0.05
        val_acc = _accuracy(held)
        if course == "overfitting":
            held, val_acc = held + 1.2 * t, _accuracy(held + 0.5 * t)
        end = vars(batches[-1]) | {"vl": held, "va": val_acc + draw.gauss(0, 0.002)}
        yield batches, SimpleNamespace(**end)


def printed(style, course="healthy", seed=0):
    head, start, batch_line, end_line = STYLES[style]
    lines = [head]
    for batches, end in epochs(course, seed):
        lines += [_fill(start, end), *(_fill(batch_line, b) for b in batches), _fill(end_line, end)]
    return "\n".join(filter(None, lines)) + "\n"


def _fill(template, reading):
    values = vars(reading)
    extra = {f"{name}_pc": 100 * values[name] for name in ("acc", "va") if name in values}
    extra |= {"e1": reading.e + 1, "ms": 1000 * reading.dt, "tps": 64 * reading.speed}
    extra |= {"fe": reading.s / 600, "secs": 600 * reading.dt, "its": 1 / reading.dt}
    extra |= {"right": round(10000 * values.get("va", 0))}
    return template.format(**values, **extra)


def trainer_state(course):
    history = []
    for batches, end in epochs(course):
        history += [
            {"epoch": b.s / 600, "learning_rate": 5e-5, "loss": b.loss, "step": b.s}
            for b in batches
        ]
        history.append(
            {"epoch": end.s / 600, "eval_accuracy": end.va, "eval_loss": end.vl, "step": end.s}
        )
    history.append({"epoch": 12.0, "step": 7200, "train_loss": 0.9, "train_runtime": 90.0})
    state = {"best_metric": 0.1, "epoch": 12.0, "global_step": 7200, "log_history": history}
    return json.dumps(state | {"max_steps": 7200}, indent=2)


#: What comes first, before an epoch, for a batch, and after an epoch.
STYLES = {
    "mxnet": (
        "INFO:root:start with arguments Namespace(batch_size=128, lr=0.1, num_epochs=12)",
        "",
        "INFO:root:Epoch[{e}] Batch [0-{b}]\tSpeed: {speed:.2f} samples/sec\taccuracy={acc:f}"
        "\tcross-entropy={loss:f}",
        "INFO:root:Epoch[{e}] Time cost={secs:.3f}\nINFO:root:Epoch[{e}] Validation-accuracy={va:f}"
        "\nINFO:root:Epoch[{e}] Validation-cross-entropy={vl:f}",
    ),
    "gluon": (
        "",
        "",
        "Epoch[{e:03}] Batch [{b:04}]/[0600]\tSpeed: {speed:f} samples/sec\t"
        " accuracy={acc_pc:f}\t loss={loss:f}\t lr=0.1",
        "[Epoch {e:03}] validation: acc-top1={va_pc:f} acc-top5=99.0 loss={vl:f}",
    ),
    "pytorch_examples": (
        "=> creating model 'resnet18'",
        "",
        "Epoch: [{e}][{b:4}/600]\tTime {dt:6.3f} ( 0.131)\tData  0.001 ( 0.002)\t"
        "Loss {loss:.4e} (1.0000e+00)\tAcc@1  50.00 ({acc_pc:6.2f})\tAcc@5  99.00 ( 99.00)",
        "Test: [ 0/40]\tTime  1.0 ( 1.0)\tLoss 9.0000e+00 (9.0000e+00)\tAcc@1   1.00 (  1.00)\n"
        "Test: [39/40]\tTime  0.1 ( 0.2)\tLoss 1.0e-01 ({vl:.4e})\tAcc@1  99.00 ({va_pc:6.3f})\n"
        " *   Acc@1 {va_pc:.3f} Acc@5 99.000",
    ),
    "pytorch_mnist": (
        "",
        "",
        "Train Epoch: {e1} [{b}00/60000 (11%)]\tLoss: {loss:.6f}",
        "\nTest set: Average loss: {vl:.4f}, Accuracy: {right}/10000 ({va_pc:.0f}%)\n",
    ),
    "pytorch_quickstart": (
        "Using cuda device",
        "Epoch {e1}\n-------------------------------",
        "loss: {loss:>7f}  [{b:>5d}/60000]",
        "Test Error: \n Accuracy: {va_pc:.2f}%, Avg loss: {vl:>8f} \n",
    ),
    "pytorch_cifar": ("", "", "[{e1}, {b:5d}] loss: {loss:.3f}", ""),
    "pytorch_words": (
        "",
        "",
        "| epoch {e1:3d} | {b:5d}/  600 batches | lr 20.00 | ms/batch {ms:5.2f} | "
        "loss {loss:5.3f} | ppl {ppl:8.2f}",
        "| end of epoch {e1:3d} | time: {secs:5.2f}s | valid loss {vl:5.3f} | valid ppl     9.00",
    ),
    "torchvision": (
        "Namespace(model='resnet18', epochs=12, start_epoch=0, label_smoothing=0.0)",
        "",
        "Epoch: [{e}]  [{b:4}/600]  eta: 0:01:05  lr: 0.1  img/s: {speed}  loss: {loss:.4f} (1.0)"
        "  acc1: 50.0000 ({acc_pc:.4f})  acc5: 99.0 (99.0)  time: {dt:.4f}  data: 0.0002"
        "  max mem: 1510",
        "Epoch: [{e}] Total time: 0:01:17\n"
        "Test:   [ 0/40]  eta: 0:00:50  loss: {vl:.4f} ({vl:.4f})  acc1: 70.0000 (70.0000)\n"
        "Test:  Total time: 0:00:09\nTest:  Acc@1 {va_pc:.3f} Acc@5 99.000",
    ),
    "timm": (
        "Training with a single process on 1 device (cuda).",
        "",
        "Train: {e} [{b:4}/600 ( 16%)]  Loss: {loss:.4f} (1.00)  Time: {dt:.3f}s, {speed:7.2f}/s"
        "  (0.131s,  977.00/s)  LR: 1.000e-02  Data: 0.004 (0.006)",
        "Test: [   0/39]  Time: 0.5 (0.5)  Loss:   9.000 ( 9.000)  Acc@1:   1.000 (  1.000)\n"
        "Test: [  39/39]  Time: 0.1 (0.1)  Loss:   0.100 ({vl:6.3f})  Acc@1:  99.0 ({va_pc:7.3f})\n"
        "Current checkpoints:\n ('./output/checkpoint-{e}.pth.tar', {va_pc})\n",
    ),
    "huggingface": (
        "***** Running training *****\n  Num examples = 50,000\n  Num Epochs = 12",
        "",
        " 10%|█         | {s}/7200 [00:10<01:30, {its:.2f}it/s]\r"
        "{{'loss': {loss:.4f}, 'grad_norm': 1.5, 'learning_rate': 4.9e-05, 'epoch': {fe:.2f}}}",
        "100%|██████████| 40/40 [00:01<00:00, 30.1it/s]\r{{'eval_loss': {vl}, 'eval_accuracy': "
        "{va}, 'eval_runtime': 1.3, 'eval_samples_per_second': 7000.1, 'epoch': {fe}}}",
    ),
    "huggingface_notebook": (
        " [7200/7200 10:00, Epoch 12/12]\nEpoch\tTraining Loss\tValidation Loss\tAccuracy",
        "",
        "",
        "{e1}\t{loss:f}\t{vl:f}\t{va:f}",
    ),
    "lightning": (
        "GPU available: True (cuda), used: True\nLOCAL_RANK: 0 - CUDA_VISIBLE_DEVICES: [0]",
        "",
        "Epoch {e}:  16%|█▌        | {b}/600 [00:01<00:05, {its:.2f}it/s, v_num=0, "
        "train_loss_step={loss:.4f}]",
        "Validation DataLoader 0:  50%|█████     | 20/40 [00:00<00:00, 300.00it/s]\n"
        "Epoch {e}: 100%|██████████| 600/600 [00:06<00:00, {its:.2f}it/s, v_num=0, "
        "train_loss_step={loss:.4f}, val_loss={vl:.4f}, val_acc={va:.4f}]",
    ),
    "keras": (
        "",
        "Epoch {e1}/12",
        "{b}/600 [=====>..............] - ETA: 3s - loss: {loss:.4f} - accuracy: {acc:.4f}",
        "600/600 [==============================] - {secs:.0f}s {ms:.0f}ms/step - loss: {loss:.4f}"
        " - accuracy: {acc:.4f} - val_loss: {vl:.4f} - val_accuracy: {va:.4f}\n\n"
        "Epoch {e1:05}: val_loss did not improve from 0.00100",
    ),
    "keras3": (
        "",
        "Epoch {e1}/12",
        "",
        "\x1b[1m600/600\x1b[0m \x1b[32m━━━━━━━━━━\x1b[0m\x1b[37m\x1b[0m \x1b[1m{secs:.0f}s"
        "\x1b[0m {ms:.0f}ms/step - accuracy: {acc:.4f} - loss: {loss:.4f} - val_accuracy: {va:.4f}"
        " - val_loss: {vl:.4f} - learning_rate: 0.0010",
    ),
    "fairseq": (
        "",
        "",
        "2024-01-01 {clock} | INFO | train_inner | epoch {e1:03}:  {b:5} / 600 loss={loss:.3f}, "
        "nll_loss=1.1, ppl=2.14, wps={tps:.1f}, ups={its:.2f}, wpb=3000, bsz=128, "
        "num_updates={s}, lr=0.0005, gnorm=0.9, loss_scale=16, train_wall=12, wall=99",
        "2024-01-01 {clock} | INFO | valid | epoch {e1:03} | valid on 'valid' subset | "
        "loss {vl:.3f} | nll_loss 1.2 | ppl 2.3 | wps 99999 | num_updates {s} | best_loss 0.1",
    ),
    "megatron": (
        "  world_size ...................................... 1",
        "",
        " [2024-01-01 {clock}] iteration {s:8}/    7200 | consumed samples: {s:12} | elapsed time "
        "per iteration (ms): {ms:.1f} | learning rate: 1.0E-04 | global batch size:   128 | "
        "lm loss: {loss:.6E} | loss scale: 1.0 | grad norm: 0.9 | number of nan iterations:   0 |",
        " validation loss at iteration {s} | lm loss value: {vl:.6E} | lm loss PPL: 9.0E+00 | ",
    ),
    "nanogpt": (
        "number of parameters: 10.65M",
        "",
        "iter {s}: loss {loss:.4f}, time {ms:.2f}ms, mfu 3.10%",
        "step {s}: train loss 1.0000, val loss {vl:.4f}\nsaving checkpoint to out",
    ),
    "llm_c": (
        "",
        "",
        "step {s:4}/7200 | loss {loss:f} (+nanz)| norm 0.9000 (+nanz)| lr 6.00e-04 | {ms:.2f} ms"
        " | 40.1% bf16 MFU | {tps:.0f} tok/s",
        "val loss {vl:f}",
    ),
    "torchtitan": (
        "",
        "",
        "[rank0]:[titan] 2025-01-01 {clock},404 - root - INFO - \x1b[31mstep: {s:2}  \x1b[32mloss: "
        "{loss:7.4f}  memory: 27.22GiB(28.65%)  tps: {tps:,.0f}  mfu: 3.49%\x1b[39m",
        "",
    ),
    "mmengine": (
        "",
        "",
        "01/01 {clock} - mmengine - INFO - Epoch(train) [{e1}][{b}/600]  base_lr: 1.0e-02 "
        "lr: 1.0e-02  eta: 0:11:02  time: {dt:.4f}  data_time: 0.0010  loss: {loss:.4f}",
        "01/01 {clock} - mmengine - INFO - Epoch(val) [{e1}][40/40]    accuracy/top1: {va_pc:.4f}"
        "  accuracy/top5: 99.0000  data_time: 0.0010  time: 0.0100",
    ),
    "detectron2": (
        "",
        "",
        "[01/01 {clock} d2.utils.events]:  eta: 0:05:11  iter: {s}  total_loss: {loss:.4g}  "
        "loss_cls: 0.1  loss_box_reg: 0.2    time: {dt:.4f}  last_time: 0.1  data_time: 0.0010  "
        "lr: 0.02  max_mem: 8536M",
        "",
    ),
    "caffe": (
        "",
        "",
        "I0101 {clock}.933523 22487 solver.cpp:218] Iteration {s} ({its:g} iter/s, 13s/100 iters),"
        " loss = {loss:g}\nI0101 {clock}.933600 22487 solver.cpp:237]     Train net output #0: "
        "loss = 1.5 (* 1 = 1.5 loss)",
        "I0101 {clock}.940000 22487 solver.cpp:330] Iteration {s}, Testing net (#0)\n"
        "I0101 {clock}.950000 22487 solver.cpp:397]     Test net output #0: accuracy = {va:g}\n"
        "I0101 {clock}.950001 22487 solver.cpp:397]     Test net output #1: loss = {vl:g} "
        "(* 1 = {vl:g} loss)",
    ),
    "tensorflow": (
        "",
        "",
        "Minibatch loss at step {s}: {loss:f}\nMinibatch accuracy: {acc_pc:.1f}%",
        "Validation accuracy: {va_pc:.2f}%",
    ),
    "fastai": (
        "epoch     train_loss  valid_loss  accuracy  time    ",
        "",
        "",
        "{e:<10}{loss:<12f}{vl:<12f}{va:<10f}00:12     ",
    ),
    "csv": (
        "epoch,step,train/loss,val/loss,val/acc",
        "",
        "{e},{s},{loss},,",
        "{e},{s},,{vl},{va}",
    ),
    "long_csv": (
        "step,tag,value",
        "",
        "{s},Loss/train,{loss}",
        "{s},Loss/val,{vl}\n{s},Accuracy/val,{va}",
    ),
    "markdown": (
        "| Epoch | Train loss | Val loss | Val acc (%) |\n|---|---|---|---|",
        "",
        "",
        "| {e1} | {loss:.4f} | {vl:.4f} | {va_pc:.2f} |",
    ),
    "json_lines": (
        "",
        "",
        '{{"loss": {loss}, "samples_per_second": {speed}, "step": {s}, "split": "train"}}',
        '{{"loss": {vl}, "accuracy": {va}, "step": {s}, "split": "val"}}',
    ),
    "home_made": (
        "",
        "",
        "[{clock}] ep={e} it={s} | TrainLoss => {loss:.4f} | {speed:.0f} img/s",
        "[{clock}] ** ep={e} dev loss -> {vl:.4f}; dev acc -> {va_pc:.2f} %",
    ),
    "home_made_epochs": (
        "",
        "Epoch {e}/11\n----------",
        "",
        "train Loss: {loss:.4f} Acc: {acc:.4f}\nval Loss: {vl:.4f} Acc: {va:.4f}\n",
    ),
    "home_made_tensors": (
        "",
        "",
        "epoch {e} batch {b} loss tensor({loss:.4f}, device='cuda:0', grad_fn=<NllLossBackward0>)",
        "Accuracy of the network on the 10000 test images: {va_pc:.2f} %",
    ),
}

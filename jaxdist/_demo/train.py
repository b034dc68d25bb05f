"""The training loop."""

import contextlib
import signal
import time
from pathlib import Path

import jax
import optax
from rich.console import Console
from rich.progress import Progress

import jaxdist as jd
from jaxdist._demo import model, text

ROWS, SHOW_EVERY, SAVE_EVERY = 32, 10, 50


def train(config: jd.DistributedTrainingConfig, steps: int, source: Path | None, directory: Path | None) -> None:
    console = Console(quiet=not config.is_master, markup=False, highlight=False, emoji=False, soft_wrap=True)
    corpus, held_out = text.load(source)

    rate = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, steps // 10, steps + 1, 1e-3)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.95))
    # With the default config, this is jd.distribute(model.loss_fn, optax.chain(jd.all_reduce(), optimizer)).
    example = text.draw(corpus, ROWS, seed=0)
    trainer = config.build(model.loss_fn, optimizer, params=jax.eval_shape(model.init_params), batch=example)
    state = trainer.init(model.init_params, batch=example)

    mesh = trainer.plan.mesh
    sizes = " x ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    console.print(f"Mesh: {sizes} on {mesh.size} {mesh.devices.flat[0].device_kind} devices")
    console.print(f"Text: {len(corpus):,} bytes to train on, {len(held_out):,} held out")

    with jd.Checkpointer(directory) if directory else contextlib.nullcontext() as checkpointer:
        state = checkpointer.resume(state) if checkpointer else state
        if int(state.step) > 0:
            console.print(f"Resumed from step {state.step}")
        with Progress(*Progress.get_default_columns(), "{task.fields[status]}", console=console) as progress:
            done, clock = int(state.step), time.perf_counter()
            task = progress.add_task("Training", total=max(steps, done), completed=done, status="")
            for step in range(done + 1, steps + 1):
                state, metrics = trainer.step(state, text.draw(corpus, ROWS, seed=step))
                if step % SHOW_EVERY == 0 or step in (1, steps):  # reading a metric waits for the devices
                    loss, now = float(metrics["loss"]), time.perf_counter()
                    speed = (step - done) * ROWS * model.LENGTH / (now - clock)
                    progress.update(task, completed=step, status=f"loss {loss:.3f}, {speed:,.0f} tokens/s")
                    done, clock = step, now
                must_stop = jd.stop_requested(step)
                if checkpointer and (must_stop or step % SAVE_EVERY == 0 or step == steps):
                    checkpointer.save(state)
                if must_stop:
                    console.print(f"Stopped after step {step}")
                    raise SystemExit(128 + signal.SIGTERM)  # Status 0 would tell a scheduler that the work is done.

    rows = text.draw(held_out, 8 * ROWS, seed=0)
    loss, entropy = float(trainer.evaluate(state, rows)["loss"]), text.unigram_entropy(held_out)
    console.print(f"Held-out loss: {loss:.3f} nats per byte (unigram entropy: {entropy:.3f})")
    prompt = max(rows[:, 1:], key=lambda row: len(set(row)))  # the most varied row, so prose and not a rule of dashes
    (sample,) = trainer.predict(model.continue_text, state, prompt[None]).tolist()
    console.print(f"Sample:\n{text.printable(bytes(sample), console.encoding)}")

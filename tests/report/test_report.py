"""The report's memory, and how it reads in a terminal and in a notebook."""

import dataclasses
import xml.etree.ElementTree as ET

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdist as jd
from jaxdist._report.formatting import fold, in_bytes
from tests.blocks import weight
from tests.models import mlp, mlp_batches, mlp_params, plan_of, synced

ADAM = optax.adam(0.1)


def report(loss, params, batch, tx=synced(ADAM), **mesh):
    trainer = jd.distribute(loss, tx, plan_of(**mesh))
    return trainer.report(trainer.init(params, batch=batch), batch)


def page(html):
    return ET.fromstring(html.replace("<br>", "<br/>"))


@pytest.mark.parametrize(
    ("tx", "mesh"),
    [
        (synced(ADAM), {"fsdp": 4, "model": 2}),
        (optax.chain(ADAM, jd.average_parameters(every=4)), {"data": 2, "fsdp": 2}),
    ],
    ids=["sharded", "per replica"],
)
@pytest.mark.optimized
def test_memory_is_what_a_device_really_holds(tx, mesh):
    trainer, batch = jd.distribute(mlp, tx, plan_of(**mesh)), mlp_batches()[0]
    state = trainer.init(mlp_params(), batch=batch)
    found, stats = trainer.report(state, batch), trainer.lower(state, batch).compile().memory_analysis()
    for field in "params", "opt_state":  # the state has not been donated
        assert found.memory[field] == sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(getattr(state, field)))
    leaf, array = found.leaves["params/w1"], state.params["w1"]
    assert (leaf.shape, leaf.spec, leaf.shard_shape) == (
        array.shape,
        array.sharding.spec,
        array.addressable_data(0).shape,
    )
    held = stats.argument_size_in_bytes + stats.temp_size_in_bytes + stats.output_size_in_bytes
    assert found.memory_bytes == held - stats.alias_size_in_bytes


def test_a_model_of_terabytes_is_never_allocated():
    found = report(lambda w, x: jnp.tanh(x @ w).mean(), weight(2**20, 2**20), weight(8, 2**20), fsdp=8)
    assert (found.memory["params"], found.memory["opt_state"]) == (2**39, 2**40 + 4)
    assert "512 GiB" in str(found)


def test_frozen_weights_and_the_keywords_of_a_step():
    trainer = jd.distribute(lambda w, x, frozen, context: context * (x @ frozen @ w).mean(), ADAM, plan_of(fsdp=2))
    found = trainer.report(trainer.init(weight(8, 2), frozen=weight(4, 8)), weight(6, 4), context=2.0)
    assert (found.memory["frozen"], found.leaves["frozen"].shard_shape) == (64, (4, 4))
    assert found.memory["inputs"] == 3 * 4 * 4 + 4 + 4 + 8  # half the batch, the context, the step and the key


HOSTILE = "<img src=x onerror=alert(1)>[bold]&"


@pytest.fixture(scope="module")
def layered():
    def loss(params, x):
        for layer in params["layers"]:
            x = x + jnp.tanh(x @ layer["up"]) @ layer["down"]
        return (x @ params[HOSTILE]).mean()

    params = {"layers": [{"up": weight(8, 16), "down": weight(16, 8)}] * 12, HOSTILE: weight(8, 3)}
    return report(loss, params, weight(4, 8), data=2, model=2)


def test_the_table_folds_layers_and_says_why_a_leaf_is_whole(layered):
    rows = [" ".join(line.split()) for line in str(layered).splitlines()]
    assert "layers/{0..11}/up 8x16 -, model 8x8 3 KiB column" in rows
    assert f"{HOSTILE} 8x3 whole 8x3 96 B 3 does not divide by 2" in rows
    assert sum(row.startswith("all-reduce model float32") for row in rows) == 1
    assert len(rows) < 35 and max(map(len, str(layered).splitlines())) <= 120


def test_names_stay_text_in_html(layered):
    root = page(layered._repr_html_())
    assert HOSTILE in [cell.text for cell in root.iter("td")] and not list(root.iter("img"))


def test_what_was_not_read_is_said_as_text(layered):
    assert layered.unread == () and "could be read" not in str(layered)
    partial = dataclasses.replace(layered, unread=(HOSTILE, *"bcdefg"))
    root = page(partial.to_html())
    assert HOSTILE in [note.text for note in root.iter("p")] and not list(root.iter("img"))
    for text in str(partial), "".join(root.itertext()):
        assert "Not all of the traffic could be read" in text and HOSTILE in text and "2 more notes" in text


def test_a_long_table_is_cut_short_and_still_adds_up():
    params = [weight(n) for n in range(1, 31)]
    found = report(lambda p, x: sum(w.sum() for w in p) * x.mean(), params, weight(2), optax.sgd(0.1))
    assert f"6 more in .leaves {4 * sum(range(1, 7))} B" in " ".join(str(found).split())


def test_a_pipeline_has_its_schedule():
    loss = jd.staged_loss(lambda p, x: x, lambda w, x: jnp.tanh(x @ w), lambda p, h, x: h.mean())
    found = report(loss, {"blocks": weight(2, 4, 4)}, weight(3, 4), stage=2)
    assert found.schedule == jd.Schedule("1f1b", 2, 3) and "wait 25%" in str(found)
    assert len(list(page(found.to_html()).iter("svg"))) == 2  # the timeline and the schedule


@pytest.mark.parametrize("name", ["1f1b", "gpipe", "interleaved", "zero-bubble"])
def test_the_picture_of_a_schedule_has_each_pass_once_and_none_overlap(name):
    schedule = jd.Schedule(name, stages=3, microbatches=6)
    passes = [box.attrib for box in page(schedule._repr_html_()).iter("rect") if box.get("fill") != "#888"]
    spans = np.array(sorted((int(box["y"]), int(box["x"]), int(box["width"])) for box in passes))
    rows = spans.reshape(3, (3 if name == "zero-bubble" else 2) * 6 * schedule.chunks, 3)
    assert (rows[:, :, 0] == rows[:, :1, 0]).all() and (np.diff(rows[:, :, 1]) > rows[:, :-1, 2]).all()


def test_the_picture_of_a_mesh_nests_devices_in_their_replicas():
    options = {"microbatches": 2, "rules": [("<script>", jax.P())], "devices": jax.devices()[::-1]}
    plan = jd.hybrid_parallel(data=2, stage=2, model=2, **options)
    words = list(page(plan._repr_html_()).itertext())
    assert words[:9] == [repr(plan), "replica 0", "stage 0", "7", "6", "stage 1", "5", "4", "replica 1"]
    assert words[-1].startswith("1f1b: forward passes")
    assert "replicas 91 to 99" in page(jd.data_parallel(replicas=100)._repr_html_()).itertext()


def test_folding():
    names = ["h/0/a1", "h/1/a1", "h/2/a1", "e0", "e5", "h/3/a1"]
    groups = fold(zip(names, "xxxxxy", strict=True))
    assert groups == [("h/{0..2}/a1", 3, "x"), ("e*", 2, "x"), ("h/3/a1", 1, "y")]


def test_bytes_are_written_without_exponents():
    assert list(map(in_bytes, [0, 999, 1000, 1536, 7 * 2**30, 2**52])) == [
        "0 B", "999 B", "0.977 KiB", "1.5 KiB", "7 GiB", "4 PiB",
    ]  # fmt: skip

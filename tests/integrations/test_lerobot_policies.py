"""LeRobot checkpoints as camera policies, compared with LeRobot's own `select_action`."""

import json
import shutil

import pytest
import torch

import protomotions_eval as pe
from protomotions_eval.integrations.lerobot.policy import load_lerobot
from protomotions_eval.integrations.remote.client import connect
from protomotions_eval.tasks.policy import Sight

pytest.importorskip("lerobot")
from huggingface_hub import hf_hub_download
from torchvision.transforms import v2

from tests.support.lerobot_writers import save_checkpoint, select_action
from tests.support.remote_helpers import serving, sight

pytestmark = pytest.mark.slow

SIZE = 32, 48


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch):
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", lambda *_, **__: pytest.fail("a download"))


@pytest.fixture(scope="module")
def act(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "checkpoints" / "last" / "pretrained_model"
    return folder, save_checkpoint(folder)


@pytest.fixture
def copied(act, tmp_path):
    return shutil.copytree(act[0], tmp_path / "copy")


def edit(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def some(seen, rows):
    return Sight([seen.slots[row] for row in rows], seen.images[rows], seen.state[rows], seen.instruction)


def floats(image):
    return image.permute(2, 0, 1) / 255


def test_a_chunk_is_what_lerobot_plays_and_does_not_depend_on_the_batch(act):
    folder, parts = act
    before, seen = torch.get_rng_state(), sight(list(range(7)), size=SIZE)
    policy = load_lerobot(folder, "cpu")
    chunks = policy.predict(seen)
    assert torch.equal(before, torch.get_rng_state())
    assert (policy.image_size, policy.repeatable, chunks.shape) == (SIZE, True, (7, 4, 40))
    parts[0].reset()
    played = [select_action(parts, floats(seen.images[5]), seen.state[5]) for _ in range(4)]
    torch.testing.assert_close(chunks[5], torch.stack(played))
    assert not torch.allclose(chunks[5], policy.predict(seen._replace(images=seen.images * 0))[5], atol=1e-4)
    for rows in ([3], [6, 0], [4, 3, 2, 1, 0]):
        assert torch.equal(policy.predict(some(seen, rows)), chunks[rows])
    with serving(folder.parent, device="cpu") as url:
        served = connect(url)
        served.reset(seen.slots, seen.slots)
        assert torch.equal(served.predict(seen), chunks)
    assert served.digest == policy.digest == load_lerobot(folder.parents[2], "cpu").digest


def test_arenas_resize_and_pad_are_applied_and_augmentation_is_not(tmp_path):
    parts = save_checkpoint(tmp_path, size=(32, 32))
    tfs = {
        "resize": {"weight": 1.0, "type": "Resize", "kwargs": {"size": [24, 32]}},
        "jitter": {"weight": 1.0, "type": "ColorJitter", "kwargs": {"hue": [-0.5, 0.5]}},
        "pad": {"weight": 1.0, "type": "Pad", "kwargs": {"padding": [0, 2, 0, 6], "fill": 0}},
    }
    training = tmp_path / "train_config.json"
    training.write_text(json.dumps({"dataset": {"image_transforms": {"enable": True, "tfs": tfs}}}))
    policy, seen = load_lerobot(tmp_path, "cpu"), sight([0], size=(480, 640))
    seen.images[:, :200, :300] //= 4
    transformed = v2.Pad([0, 2, 0, 6])(v2.Resize([24, 32])(floats(seen.images[0])))
    assert policy.image_size == (480, 640)
    expected = select_action(parts, (255 * transformed).round() / 255, seen.state[0])
    torch.testing.assert_close(policy.predict(seen)[0, 0], expected)
    edit(training, lambda it: it["dataset"]["image_transforms"].update(enable=False))
    assert load_lerobot(tmp_path, "cpu").image_size == (32, 32)


def test_each_episode_has_its_own_temporal_ensemble(tmp_path):
    parts = save_checkpoint(tmp_path, n_action_steps=1, temporal_ensemble_coeff=0.01)
    policy = load_lerobot(tmp_path, "cpu")
    policy.reset([0, 1], [0, 0])
    for step in range(5):
        policy.reset([0], [0])
        if step == 3:
            policy.reset([1], [0])
            parts[0].reset()
        seen = sight([0, 1], step, SIZE)
        expected = select_action(parts, floats(seen.images[1]), seen.state[1])
        torch.testing.assert_close(policy.predict(seen)[1], expected[None])


@pytest.mark.parametrize("history", [1, 2])
def test_diffusion_has_each_episodes_own_noise_and_history(tmp_path, history, monkeypatch):
    pytest.importorskip("diffusers")
    parts = save_checkpoint(tmp_path, "diffusion", n_obs_steps=history)
    policy, before = load_lerobot(tmp_path, "cpu"), torch.get_rng_state()
    sights = [sight([0, 1], step, SIZE) for step in range(4)]

    def play(seeds, rows):
        policy.reset([0, 1], seeds)
        return torch.cat([policy.predict(some(seen, rows))[-1] for seen in sights])

    alone = play([0, 5], [1])
    assert torch.equal(alone, play([9, 5], [0, 1])) and not torch.equal(alone, play([0, 6], [1]))
    assert torch.equal(before, torch.get_rng_state())

    monkeypatch.setattr(torch, "randn", lambda *_, **it: torch.zeros(it.get("size") or _[0]))
    steps = [seen for seen in sights for _ in range(3 if history == 1 else 1)]
    expected = [select_action(parts, floats(seen.images[1]), seen.state[1]) for seen in steps]
    torch.testing.assert_close(play([0, 0], [0, 1]), torch.stack(expected), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("named", ["planted.Step", "lerobot.scripts.lerobot_train.Step"])
def test_no_module_that_a_checkpoint_names_is_imported(copied, monkeypatch, named):
    (copied / "planted.py").write_text("import pathlib; pathlib.Path(__file__).with_name('ran').touch()")
    monkeypatch.syspath_prepend(copied)
    edit(copied / "config.json", lambda it: it.update(trust_remote_code=True))
    edit(copied / "policy_postprocessor.json", lambda it: it["steps"].append({"class": named}))
    with pytest.raises(pe.InputError, match=f"would import '{named}'"):
        load_lerobot(copied, "cpu")
    assert not (copied / "ran").exists()


def test_what_a_model_asks_of_the_hub_is_not_fetched(act, monkeypatch):
    looked_up = []
    monkeypatch.setattr("socket.getaddrinfo", lambda *args, **_: looked_up.append(args) or [])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(type(act[1][0]), "predict_action_chunk", lambda *_: hf_hub_download("no/model", "vocab.json"))
    with pytest.raises(pe.InputError, match=r"offline \(LocalEntryNotFoundError"):
        load_lerobot(act[0], "cpu")
    assert not looked_up


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda it: (it / "config.json").unlink(), "no config.json"),
        (lambda it: (it / "config.json").write_text("{"), "config.json: it is not a JSON object"),
        (lambda it: (it / "policy_preprocessor.json").unlink(), "migrate_policy_normalization"),
        (lambda it: (it / "model.safetensors").write_bytes(b"cut short"), "cannot run it"),
        (lambda it: edit(it / "config.json", lambda config: config.update(n_encoder_layers=2)), "Missing key"),
        (lambda it: edit(it / "config.json", lambda config: config.update(type="unheard")), "'unheard'"),
        (lambda it: edit(it / "config.json", lambda config: config.update(use_peft=True)), "PEFT"),
        (lambda it: save_checkpoint(it, state=14), r"observation.state \[14\]"),
        (lambda it: save_checkpoint(it, action=29), "action has 29 numbers"),
    ],
)
def test_a_checkpoint_that_cannot_be_run_is_refused_with_the_cause(copied, damage, message):
    damage(copied)
    with pytest.raises(pe.InputError, match=message) as error:
        load_lerobot(copied, "cpu")
    assert str(error.value).startswith(str(copied))

"""Small random models of Hugging Face's transformers, converted, against themselves."""

import copy
import pickle
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
ours = pytest.importorskip("numbadcn.torch")

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
STAGES = {"out_features": ["stage2", "stage3", "stage4"]}
RESNET = {"embedding_size": 4, "hidden_sizes": [4, 8, 8, 8], "depths": [1] * 4}
DETR = {
    "d_model": 32,
    "num_queries": 5,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
}
REAL_TIME = DETR | {"encoder_in_channels": [8] * 3, "encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3}


def config_of(name):
    resnet = transformers.ResNetConfig(**RESNET, **STAGES)
    if name == "Mask2Former":
        backbone = transformers.ResNetConfig(**RESNET, out_features=["stage1", *STAGES["out_features"]])
        widths = dict.fromkeys(
            ("feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim", "dim_feedforward"), 32
        )
        return {"backbone_config": backbone, "encoder_layers": 2, "decoder_layers": 2, "num_queries": 5, **widths}
    if name == "GroundingDino":
        text = transformers.BertConfig(
            vocab_size=200, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
        )
        return DETR | {"backbone_config": resnet, "text_config": text}
    options = DETR if name == "DeformableDetr" else REAL_TIME
    return options | {"backbone_config": resnet} | ({"decoder_n_points": [3, 1, 2]} if name == "DFine" else {})


def model_of(name, **more):
    torch.manual_seed(0)
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**config_of(name), **more))
    for key, parameter in model.named_parameters():
        if "sampling_offsets" in key or "attention_weights" in key:
            torch.nn.init.normal_(parameter, std=0.3)
    return model.eval()


def trained(model):
    """The decoder's states, and every parameter's gradient."""
    torch.manual_seed(1)
    given = {"pixel_values": torch.randn(2, 3, 64, 96)}
    if "Dino" in type(model).__name__:
        given["input_ids"] = torch.tensor([[101, 5, 7, 102]] * 2)
    outputs = model(**given)
    states = outputs.get("last_hidden_state", outputs.get("transformer_decoder_last_hidden_state"))
    (states * torch.randn(states.shape)).sum().backward()
    return {"states": states.detach()} | {
        key: each.grad for key, each in model.named_parameters() if each.grad is not None
    }


def assert_alike(found, expected):
    assert found.keys() == expected.keys()
    floor = 1e-6 * max(each.norm() for each in expected.values())  # some gradients are zero but for rounding
    for key, each in expected.items():
        assert (found[key] - each).norm() <= 1e-4 * each.norm() + floor, key


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("DeformableDetr", "RTDetr", "RTDetrV2", "DFine", "Mask2Former", "GroundingDino")),
        ("RTDetrV2", {"decoder_method": "discrete"}),
    ],
    ids=str,
)
def test_a_converted_model_keeps_its_keys_outputs_and_gradients(name, options):
    theirs = model_of(name, **options)
    model = pickle.loads(pickle.dumps(ours.convert(ours.convert(copy.deepcopy(theirs)))))
    assert list(model.state_dict()) == list(theirs.state_dict())
    with mock.patch("torch.nn.functional.grid_sample", side_effect=AssertionError), torch.profiler.profile() as profile:
        found = trained(model)
    layers = sum(type(each).__name__.endswith("MultiscaleDeformableAttention") for each in theirs.modules())
    assert sum(event.name == "deform_attentionBackward" for event in profile.events()) == layers > 0
    assert_alike(found, trained(theirs))


def test_a_subclass_is_converted_and_compiles_to_our_operator():
    theirs = type(model_of("Mask2Former").pixel_level_module.decoder.encoder.layers[0].self_attn)

    class Doubled(theirs):
        def forward(self, *args, **kwargs):
            return 2 * super().forward(*args, **kwargs)[0]

    layer, tokens, graphs = Doubled(8, 2, 1, 2), torch.randn(1, 6, 8), []
    given = {
        "encoder_hidden_states": tokens,
        "reference_points": torch.rand(1, 6, 1, 2),
        "spatial_shapes_list": [(2, 3)],
    }
    expected = layer(tokens, **given)
    compiled = torch.compile(
        ours.convert(layer), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    torch.testing.assert_close(compiled(tokens, **given), expected)
    assert "numbadcn.deform_attention" in graphs[0].code
    assert isinstance(layer, Doubled)

import numpy as np
import pytest

import polytape as pt
from polytape import nn, optim
from polytape.nn import functional as F
from tests.support import batch, close, normal, trainer

pytestmark = pytest.mark.usefixtures("reference")


def test_state_dict_keys_and_layouts():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Sequential(nn.Linear(4, 2, bias=False)))
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    assert shapes == {"0.weight": (4, 3), "0.bias": (4,), "2.0.weight": (2, 4)}
    assert len(model) == 3 and model[:2](normal(5, 3)).shape == (5, 4)
    assert "(0): Linear(in_features=3, out_features=4, bias=True)" in repr(model)


def test_a_shared_parameter_is_trained_once():
    layer = nn.Linear(3, 3)
    assert len(list(nn.Sequential(layer, layer).parameters())) == 2


def test_a_state_dict_keeps_its_values_and_restores_them(engine):
    model, _, step = trainer(4, 3, optimizer=optim.SGD, lr=0.5)
    step, data, saved = pt.jit(step), batch(8, 4, 3), model.state_dict()
    first = step(*data).item()
    assert step(*data).item() < first
    model.load_state_dict(saved)
    assert step(*data).item() == first


def test_a_wrong_state_dict_changes_nothing():
    model = nn.Linear(2, 2)
    before = model.weight.tolist()
    with pytest.raises(pt.ArgumentError, match=r"lacks \['bias'\]"):
        model.load_state_dict({"weight": np.zeros((2, 2))})
    with pytest.raises(pt.ShapeError, match="'bias'"):
        model.load_state_dict({"weight": np.zeros((2, 2)), "bias": np.zeros(3)})
    assert model.weight.tolist() == before


def test_layer_norm_avoids_catastrophic_cancellation():
    close(F.layer_norm([1e4, 10001, 10002, 10003], 4), [-1.34164, -0.44721, 0.44721, 1.34164])


def test_a_label_out_of_range_is_an_error_on_the_host_and_on_the_device():
    with pytest.raises(IndexError, match="label 3 is not one of 3 classes"):
        F.cross_entropy(normal(2, 3), [0, 3])
    with pytest.raises(IndexError, match="a label is neither one of 3 classes"):
        F.cross_entropy(normal(2, 3), pt.asarray([0, 3])).item()


def test_a_shared_module_is_called_and_saved_under_each_name_and_visited_once():
    layer, visited = nn.Linear(3, 3), []
    model = nn.Sequential(layer, layer).apply(visited.append)
    assert visited == [layer, model] == list(model.modules())[::-1]
    assert list(model.state_dict()) == ["0.weight", "0.bias", "1.weight", "1.bias"]
    close(model(normal(3)), layer(layer(normal(3))))


def test_buffers_may_be_absent_or_left_out_of_the_state_dict():
    model = nn.Module()
    model.register_buffer("table", np.ones(2), persistent=False)
    model.register_buffer("later", None)
    assert not model.state_dict() and [name for name, _ in model.named_buffers()] == ["table"]
    model.later = np.zeros(2)
    assert model.state_dict()["later"].tolist() == [0, 0]


def test_non_strict_loading_reports_the_keys():
    found = nn.Linear(1, 1).load_state_dict({"weight": [[1]], "other": 0}, strict=False)
    assert (found.missing_keys, found.unexpected_keys) == (["bias"], ["other"])


def test_to_casts_and_moves_and_keeps_weights_tied(engines):
    model = nn.Sequential(nn.Embedding(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 4))
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)
    expected = model.eval()([1, 2]).numpy()
    model.to(engines("reference")).to(pt.float64)
    assert model[2].weight is model[0].weight and model[0].weight.device is engines("reference")
    assert [x.dtype for x in model.buffers()] == [pt.float64, pt.float64, pt.int32]
    assert [p.requires_grad for p in model.parameters()] == [True, False, False, True]
    close(model([1, 2]), expected)


def test_module_lists_and_dicts_mutate_like_python_containers():
    a, b, c = nn.ReLU(), nn.Tanh(), nn.GELU()
    items = nn.ModuleList([a]).append(b)
    items.insert(0, c)
    del items[1]
    assert list(items.named_children()) == [("0", c), ("1", b)] and list(items[1:]) == [b]
    named = nn.ModuleDict({"a": a})
    named["b"] = b
    assert named.pop("a") is a and dict(named) == {"b": b} and "a" not in named


def test_a_recording_guards_options_and_list_items():
    model = nn.Sequential(nn.LeakyReLU(0.5))
    blocks = nn.ModuleList([model])
    call = pt.jit(lambda x: sum(block(x) for block in blocks))
    assert call(-4.0).item() == -2
    model[0].negative_slope = 0.25
    assert call(-4.0).item() == -1
    blocks.append(nn.Identity())
    assert call(-4.0).item() == -5


def test_a_mode_that_is_set_inside_jit_holds_after_each_call():
    model, recordings = nn.Dropout(1.0), []
    train = pt.jit(lambda x: (recordings.append(1), model.train()(x))[1])
    test = pt.jit(lambda x: (recordings.append(1), model.eval()(x))[1])
    for _ in range(3):
        assert train(1.0).item() == 0 and model.training
        assert test(1.0).item() == 1 and not model.training
    train.clear_cache(), train.tape(1.0)
    assert len(recordings) == 3 and not model.training


@pytest.mark.parametrize("start", [None, 0.0])
def test_state_in_a_plain_attribute_is_carried_from_call_to_call(start):
    class Carrying(nn.Module):
        def forward(self, x):
            self.h = (x if self.h is None else self.h[0] + x,)
            return self.h[0]

    model = Carrying()
    model.h = None if start is None else (pt.asarray(start),)
    call = pt.jit(model)
    assert [call(pt.ones(())).item() for _ in range(3)] == [1, 2, 3]


def test_an_attribute_may_pass_a_tensor_on_within_a_call():
    model, recordings = nn.Module(), []

    @pt.jit
    def call(x):
        model.kept = x * 2
        recordings.append(1)
        return model.kept

    assert [call(x).item() for x in (1.0, 2.0, 3.0, 4.0)] == [2, 4, 6, 8] and len(recordings) == 1


def test_dropout_layers_drop_elements_or_channels_in_training():
    pt.manual_seed(0)
    kept = nn.Dropout2d(0.25)(pt.ones((40, 50, 2, 3))).numpy().reshape(2000, 6)
    assert (kept == kept[:, :1]).all() and kept.mean() == pytest.approx(1, abs=0.05)
    for layer in (nn.GRU(3, 3, 2, dropout=0.5), nn.TransformerEncoderLayer(3, 1, 4)):
        runs = [layer.train(mode)(normal(4, 3))[0].tolist() for mode in (1, 1, 0, 0)]
        assert runs[0] != runs[1] and runs[2] == runs[3]


def test_attention_returns_the_weights_it_used_and_zeros_for_fully_masked_rows():
    layer, x = nn.MultiheadAttention(4, 1, 0.5, bias=False), pt.asarray(normal(5, 4))
    mask = np.arange(5)[:, None] == np.full(5, 2)
    y, weights = layer(x, x, x, attn_mask=mask)
    close(y, layer.out_proj(weights @ x @ layer.in_proj_weight[8:].T))
    y.sum().backward()
    assert not weights[2].any() and np.isfinite(layer.in_proj_weight.grad.numpy()).all()


@pytest.mark.parametrize("need_weights", [True, False])
def test_is_causal_needs_no_mask(need_weights):
    layer, x = nn.MultiheadAttention(4, 2, add_zero_attn=need_weights), [normal(5, 4)] * 3
    expected = layer(*x, attn_mask=np.triu(np.ones((5, 5), bool), 1))[0]
    close(layer(*x, need_weights=need_weights, is_causal=True)[0], expected)


def test_the_backward_pass_of_a_sequence_is_linear_in_its_length():
    layer = nn.LSTM(2, 3)

    def elements(steps):
        tape = pt.jit(lambda x: layer(x)[0].sum().backward()).tape(normal(steps, 4, 2))
        return sum(tape.graph.values[command.result].size for command in tape.graph.commands)

    assert elements(40) < 4.2 * elements(10)


def test_bad_layer_arguments_and_inputs_raise():
    x = normal(5, 2, 4)
    for make, message in [
        (lambda: nn.Linear(2.5, 1), "in_features must be an integer"),
        (lambda: nn.Linear(1, 1, device="cuda"), "device must be an Engine"),
        (lambda: nn.Linear(1, 1).to("cuda"), r"Engine\('cuda'\)"),
        (lambda: setattr(nn.Linear(1, 1), "bias", pt.zeros(1)), "is a parameter"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "not divisible by 2 groups"),
        (lambda: nn.Conv1d(1, 1, 3, 2, "same"), "stride of 1"),
        (lambda: nn.ConvTranspose1d(2, 1, 3, 2)(x, [11]), r"cannot produce output_size \[11\]"),
        (lambda: nn.Dropout(1.5), "probability"),
        (lambda: nn.Embedding(3, 2, 3), "padding_idx 3"),
        (lambda: nn.BatchNorm2d(2)(x), r"\(N, 2, ...\) with 4 axes"),
        (lambda: nn.LSTM(3, 2)(x), "3 features"),
        (lambda: nn.LSTM(4, 2)(x, normal(1, 2, 2)), r"pair \(h, c\)"),
        (lambda: nn.GRU(4, 2)(x, normal(1, 1, 2)), r"must be \(1, 2, 2\)"),
        (lambda: nn.RNN(4, 2)(x[:0]), "no steps"),
        (lambda: nn.MultiheadAttention(5, 2), "2 heads"),
        (lambda: nn.MultiheadAttention(4, 2)(x, x[:, :1], x[:, :1]), r"\(S, N, 4\)"),
        (lambda: nn.MultiheadAttention(4, 2)(x, x, x, np.ones((5, 2), bool)), r"be \(2, 5\)"),
        (lambda: nn.Sequential(abs), "Sequential takes a Module"),
        (lambda: nn.ModuleDict({"keys": nn.ReLU()}), "'keys' cannot name"),
        (lambda: nn.ModuleList()[0], "not a position"),
    ]:
        with pytest.raises(pt.PolytapeError, match=message):
            make()


@pytest.mark.parametrize(
    "hide",
    [lambda layer: [layer], lambda layer: {"a": (nn.Sequential(layer),)}, lambda x: [x.weight]],
)
def test_parameters_that_only_a_plain_container_holds_are_refused(hide):
    model, layer = nn.Sequential(nn.Identity()), nn.Linear(1, 1)
    model[0].layers = hide(layer)
    for listing in (model.parameters, model.state_dict):
        with pytest.raises(pt.ArgumentError, match=r"Sequential\.0\.layers is a plain"):
            listing()
    model.layer = layer
    assert list(model.state_dict()) == ["layer.weight", "layer.bias"]
    model[0].layers, model[0]._teacher = [model], hide(nn.Linear(1, 1))
    assert len(list(model.parameters())) == 2 and not list(model[0].parameters())


def test_an_optimizer_refuses_a_parameter_that_a_conversion_has_replaced():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    optimizer = pt.optim.SGD(model.parameters())
    model[1].to(pt.float64)
    model(pt.ones(1)).sum().backward()
    with pytest.raises(pt.GradientError, match=r"replaced the parameter '1\.weight'"):
        optimizer.step()

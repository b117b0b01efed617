"""What a picture looks like, however it was given."""

import io
import math

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from parts import Remote

from stoker import Engine
from stoker.extensions import LogReport
from stoker.media import Histogram, Image, Text, Vector
from stoker.plotting.curves import downsample
from stoker.sinks.bars import bars

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
CHW = torch.from_numpy(RGB).permute(2, 0, 1)


@pytest.mark.parametrize(
    "x",
    [
        RGB,
        RGB[None],
        RGB / 255,
        RGB.astype(np.int64),
        RGB.astype(np.uint16),
        RGB.tolist(),
        RGB.astype(">i2"),
        PIL.Image.fromarray(RGB),
        PIL.Image.fromarray(RGB).quantize(),
        [PIL.Image.fromarray(RGB).convert("CMYK")],
        CHW,
        CHW[None],
        [CHW],
        (CHW / 255).requires_grad_() * 1,
        [(CHW / 255).requires_grad_()],
        (CHW / 255).half(),
        CHW.to_sparse(),
    ],
    ids=lambda x: f"{type(x).__name__}-{getattr(x, 'dtype', '')}",
)
def test_every_form_of_one_picture_gives_its_pixels(x):
    np.testing.assert_array_equal(Image(x).pixels(), RGB)


@pytest.mark.parametrize("shape", [(5, 7), (1, 5, 7), (5, 7, 1), (1, 1, 5, 7), (1, 5, 7, 1)])
def test_grey_pictures_have_one_channel(shape):
    np.testing.assert_array_equal(Image(RGB[..., 0].reshape(shape)).pixels(), RGB[..., :1])


@pytest.mark.parametrize(
    ("values", "options", "levels"),
    [
        (torch.tensor([0.2, 0.4]), {}, [51, 102]),
        (torch.tensor([0.25, 1], dtype=torch.bfloat16), {}, [64, 255]),
        (torch.tensor([-1.0, 0, 3]), {}, [0, 64, 255]),
        (torch.tensor([-2.0, 0, 0.6]), {"value_range": (-1, 1)}, [0, 128, 204]),
        (torch.tensor([0, 1, 4], dtype=torch.uint8), {"value_range": (0, 4)}, [0, 64, 255]),
        (torch.tensor([False, True]), {}, [0, 255]),
        (torch.tensor([0, 1]), {}, [0, 255]),
        (torch.tensor([0, 1000, 4000]), {}, [0, 64, 255]),
        (torch.tensor([math.nan, math.inf, -math.inf, 0.2]), {}, [0, 255, 0, 51]),
        (torch.tensor([-3.0, -3.0]), {}, [0, 0]),
    ],
)
def test_values_become_levels(values, options, levels):
    assert Image(values[None], **options).pixels().ravel().tolist() == levels


@pytest.mark.parametrize("shape", [(5, 6, 7), (5, 1, 6, 7), (5, 6, 7, 1)])
@pytest.mark.parametrize(("columns", "across", "down"), [(None, 3, 2), (2, 2, 3), (99, 5, 1)])
def test_a_batch_is_a_grid(shape, columns, across, down):
    batch = np.arange(5 * 6 * 7, dtype=np.uint8)
    grid = Image(batch.reshape(shape), columns=columns).pixels()
    assert grid.shape == (8 * down - 2, 9 * across - 2, 1)
    for index, tile in enumerate(batch.reshape(5, 6, 7, 1)):
        line, column = divmod(index, across)
        np.testing.assert_array_equal(grid[8 * line :, 9 * column :][:6, :7], tile)


@pytest.mark.parametrize(
    ("shape", "shown"),
    [
        ((3, 8, 3), {"CHW": (8, 3, 3), "HWC": (3, 8, 3)}),
        ((4, 8, 8), {"NHW": (18, 18, 1), "CHW": (8, 8, 4)}),
        ((1, 3, 8, 4), {"NCHW": (8, 4, 3), "NHWC": (3, 8, 4)}),
        ((2, 2, 5, 6), {"NCHW": (12, 14, 1), "NHWC": (10, 26, 1)}),
    ],
)
def test_an_ambiguous_shape_names_the_argument_that_settles_it(shape, shown):
    first, second = shown
    with pytest.warns(UserWarning, match=f'layout="{first}".*layout="{second}"'):
        assert Image(torch.zeros(shape)).pixels().shape == shown[first]
    assert {name: Image(torch.zeros(shape), layout=name).pixels().shape for name in shown} == shown


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"layout": "NCHW"}, r"\['CHW', 'HWC', 'NHW'\]"),
        ({"value_range": 255}, r"\(-1, 1\)"),
        ({"value_range": (1, 1)}, r"\(-1, 1\)"),
        ({"columns": 0}, "from 1 up"),
        ({"x": [torch.zeros(2, 2), torch.zeros(2, 5)]}, r"\(2, 2\), \(2, 5\).*one shape"),
        ({"x": [np.zeros((2, 2)), np.zeros((2, 5))]}, r"\(2, 2\), \(2, 5\).*one shape"),
    ],
)
def test_bad_options_are_refused_where_they_are_written(options, fix):
    with pytest.raises(ValueError, match=fix):
        Image(**{"x": CHW, **options})


def test_a_grey_picture_with_transparency_keeps_it():
    assert Image(PIL.Image.new("LA", (7, 5), (9, 200))).pixels()[0, 0].tolist() == [9, 9, 9, 200]


def test_a_list_may_mix_numbers_and_tensors_with_a_graph():
    mixed = [torch.ones((), requires_grad=True), 2.5, np.int8(3)]
    assert Vector(mixed).value.tolist() == [1, 2.5, 3]


def test_a_picture_stays_on_its_device_until_it_is_shown():
    assert Image(torch.empty(3, 8, 8, device="meta")).value.is_meta
    before = Remote.reads
    image = Image(Remote.of([[0.0, 1.0]]))
    assert Remote.reads == before
    assert image.pixels().ravel().tolist() == [0, 255]


@pytest.mark.gpu
def test_a_picture_on_a_gpu_gives_its_pixels():
    np.testing.assert_array_equal(Image(CHW.cuda()).pixels(), RGB)


@pytest.mark.parametrize(
    "values", [[], [math.nan], [0, 0], [1, 1 + 1e-15], [-1e308, 1e308, math.inf], [True, False]]
)
def test_a_histogram_of_any_numbers_counts_the_finite_ones(values):
    places, counts = bars(Histogram(values))
    assert np.isfinite(places).all()
    assert counts.sum() == sum(map(math.isfinite, values))


def test_a_png_holds_the_pixels():
    image = Image(CHW)
    np.testing.assert_array_equal(PIL.Image.open(io.BytesIO(image.png())), RGB)
    assert (image.layout, image.numpy().shape) == ("CHW", (3, 5, 7))


@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        (torch.tensor([3, 5]), np.int64),
        (torch.tensor([3.0, 5.0], dtype=torch.bfloat16, requires_grad=True), np.float32),
        (torch.tensor([-3, 3 + 4j]), np.float32),
    ],
)
def test_numpy_gives_real_numbers_of_a_dtype_that_numpy_has(x, dtype):
    np.testing.assert_array_equal(Vector(x).numpy(), np.array([3, 5], dtype), strict=True)


def test_bins_are_numpys_of_the_finite_values():
    values = np.random.default_rng(0).normal(size=99)
    histogram = Histogram(np.append(values, math.nan).reshape(10, 10))
    np.testing.assert_equal(histogram.bins(), np.histogram(values, 40))


def saved_inside_a_window(to, media):
    trainer = Engine(lambda i: media(i) if i < 50 else None)
    log = LogReport(trigger=(100, "iteration"), log_name=None, to=to)
    trainer.extend(log)
    trainer.run(range(200), max_iters=60)
    file = io.BytesIO()
    torch.save([trainer.state_dict(), log.state_dict()], file)
    return file.getvalue()


def test_the_latest_media_of_an_open_window_are_saved_with_their_options():
    def media(i):
        picture = Image(np.full((3, 2, 3), i), layout="HWC", value_range=(0, 245))
        return {"i": picture, "v": Vector([i]), "h": Histogram([i]), "t": Text(str(i))}

    states = torch.load(io.BytesIO(saved_inside_a_window(len, media)), weights_only=True)
    trainer, sent = Engine(lambda i: None), []
    log = LogReport(trigger=(100, "iteration"), log_name=None, to=sent.append)
    trainer.extend(log)
    trainer.load_state_dict(states[0])
    log.load_state_dict(states[1])
    trainer.run(range(200), max_iters=100)

    [row] = sent
    assert row["i"].pixels().tolist() == np.full((3, 2, 3), 51).tolist()
    assert [type(row[key]) for key in "vht"] == [Vector, Histogram, Text]
    assert (row["v"].value.tolist(), row["t"].value) == ([49], "49")


def test_saved_state_holds_one_picture_a_key_and_none_that_no_sink_shows():
    def media(i):
        return {"i": Image(torch.zeros(100, 250))}

    assert 100_000 < len(saved_inside_a_window(len, media)) < 110_000
    assert len(saved_inside_a_window((), media)) < 10_000


@given(
    length=st.integers(1, 3000),
    most=st.integers(8, 200),
    marks=st.lists(st.floats(0, 1), min_size=3, max_size=3),
)
def test_downsampling_keeps_the_ends_the_spikes_and_the_gaps(length, most, marks):
    y = np.sin(np.arange(length))
    y[[int(mark * (length - 1)) for mark in marks]] = [50, -50, math.nan]
    kept = downsample(y, most)
    assert len(kept) <= most
    assert (np.diff(kept) > 0).all()
    assert {0, length - 1, *np.flatnonzero(~(abs(y) <= 1))} <= set(kept)

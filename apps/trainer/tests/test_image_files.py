"""Images as people save them, and the command's ways to name them."""

import base64
import functools
import io
import json
import threading
import tracemalloc
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from command import command  # noqa: F401
from PIL import Image
from vision import chat, make_vlm, picture

from grpokit.cli import main
from grpokit.data.files.loading import load_rows
from grpokit.data.files.options import DataOptions
from grpokit.data.images.opening import Opener

GREY = np.tile(np.arange(0, 240, 10, dtype=np.uint8), (16, 1))
RAMP = Image.fromarray(np.stack([GREY] * 3, axis=-1))
REWARD = """
import json

def corner(prompts, completion_ids, **_):
    pictures = [[block["image"] for block in prompt[-1]["content"] if "image" in block] for prompt in prompts]
    with open("seen.jsonl", "a") as file:
        file.write(json.dumps([[one.getpixel((0, 0)) for one in own] for own in pictures]) + "\\n")
    return [sum(ids) % 5 for ids in completion_ids]
"""


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(RAMP.rotate(90, expand=True), "JPEG", quality=100, exif=exif)


def black_with_alpha(mode):
    return Image.fromarray(np.stack([0 * GREY, 255 - GREY], axis=-1)).convert(mode)


FORMS = {
    "exif": rotated,
    "exif, opened": lambda: Image.open(io.BytesIO(rotated())),
    "cmyk": lambda: saved(RAMP.convert("CMYK"), "JPEG", quality=100),
    "alpha": lambda: saved(black_with_alpha("RGBA")),
    "grey alpha": lambda: saved(black_with_alpha("LA")),
    "grey": lambda: saved(RAMP.convert("L")),
    "palette": lambda: saved(RAMP.quantize(), "GIF"),
    "16-bit png": lambda: saved(Image.fromarray(GREY.astype(np.uint16) * 257)),
    "16-bit tiff": lambda: saved(Image.fromarray((GREY.astype(np.uint16) * 257).astype(">u2")), "TIFF"),
    "webp": lambda: saved(RAMP, "WEBP", lossless=True),
    "stored": lambda: {"bytes": saved(RAMP), "path": "elsewhere.png"},
    "data url": lambda: "data:image/png;base64," + base64.b64encode(saved(RAMP)).decode(),
    "array": lambda: np.asarray(RAMP),
    "tensor": lambda: torch.tensor(np.asarray(RAMP)).permute(2, 0, 1),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_picture_that_a_viewer_shows(form):
    opened = Opener().open(FORMS[form](), "It")
    assert (opened.mode, opened.size) == ("RGB", RAMP.size)
    assert np.abs(np.asarray(opened, dtype=int) - np.asarray(RAMP)).max() <= 2
    assert Opener().open(opened, "It").tobytes() == opened.tobytes()


def test_the_cap_keeps_the_shape_and_leaves_small_pictures_alone():
    assert Opener(max_pixels=600).open(picture(0, (300, 200)), "It").size == (30, 20)
    assert Opener(max_pixels=600).open(RAMP, "It").size == RAMP.size


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (saved(picture(0), "JPEG")[:900], "truncated"),
        (b"", "damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\nshowpage\n", "format"),
        (b"P5 20000 20000 255 ", "exceeds limit of 178956970 pixels"),
        (Image.new("F", (4, 4)), "no known range"),
        ("file:///picture.png", "only http"),
        (7, "a path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_opened_says_why(source, message):
    with pytest.raises(ValueError, match=f"^It.* cannot be opened: .*{message}"):
        Opener().open(source, "It")


@pytest.fixture(scope="session")
def vlm_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vlm")
    for part in make_vlm("qwen3_vl"):
        part.save_pretrained(folder)
    return folder


@pytest.fixture
def run(grpokit, vlm_folder):
    Path("data/pictures").mkdir(parents=True)
    for seed in (0, 1):
        picture(seed).save(f"data/pictures/{seed} é.png")
    Path("rewards.py").write_text(REWARD)
    sizes = "--max_steps 1 --num_generations 2 --per_device_train_batch_size 6 --output_dir run"
    base = f"--model_name_or_path {vlm_folder} --reward_funcs rewards.py:corner {sizes}"
    return lambda flags, verb="train": grpokit(f"{base} {flags}", verb)


def write_data(kind):
    """Three rows: with picture 0, with none, and with pictures 1 and 0."""
    names = [["pictures/0 é.png"], [], ["pictures/1 é.png", "pictures/0 é.png"]]
    files = [[Path("data", name).read_bytes() for name in own] for own in names]
    if kind in ("jsonl", "folder", "stream"):
        Path("data/train.jsonl").write_text("".join(json.dumps({"prompt": "a", "images": own}) + "\n" for own in names))
        return {"jsonl": "data/train.jsonl", "folder": "data", "stream": "data --dataset_streaming"}[kind]
    if kind == "csv":
        several = json.dumps(names[2]).replace('"', '""')
        Path("data/a.csv").write_text(f'Prompt,Photo\na,pictures\\0 é.png \na,\na,"{several}"\n', encoding="utf-8")
        return "data/a.csv --image_column photo"
    if kind == "inside":
        prompts = [
            chat([*({"type": "image", "path": one} for one in own), {"type": "text", "text": "a"}]) for own in names
        ]
        Path("data/a.json").write_text(json.dumps([{"prompt": prompt} for prompt in prompts]))
        return "data/a.json"
    if kind == "bytes":
        pyarrow.parquet.write_table(pyarrow.table({"prompt": ["a"] * 3, "images": files}), "a.parquet")
        return "a.parquet"
    stored = [[{"bytes": content, "path": None} for content in own] for own in files]
    features = datasets.Features(prompt=datasets.Value("string"), images=datasets.List(datasets.Image()))
    table = datasets.Dataset.from_dict({"prompt": ["a"] * 3, "images": stored}, features)
    if kind == "parquet":
        table.to_parquet("a.parquet")
        return "a.parquet"
    table.save_to_disk("saved")
    return "saved --dataset_streaming" if kind == "saved stream" else "saved"


@pytest.mark.parametrize(
    "kind", ["jsonl", "folder", "stream", "csv", "inside", "bytes", "parquet", "saved", "saved stream"]
)
def test_every_way_to_name_images_gives_the_same_prompts(run, kind):
    status, _, err = run(f"--dataset_name {write_data(kind)}")
    assert status == 0, err
    first, second = (list(picture(seed).getpixel((0, 0))) for seed in (0, 1))
    assert json.loads(Path("seen.jsonl").read_text())[::2] == [[first], [], [second, first]]


def test_check_eval_data_and_the_report(run, capsys):
    data = f"--dataset_name {write_data('parquet')}"
    status, out, err = run(f"{data} --max_image_pixels 4096", "check")
    assert status == 0, err
    assert "<|vision_start|><image> x 4 <|vision_end|>a" in out
    status, out, err = run(f"{data} --results results.json", "eval")
    assert status == 0, err
    assert "[image] [image] a" in out
    assert json.loads(Path("results.json").read_text())["groups"][0]["prompt"][0]["content"][0] == {"type": "image"}
    assert main(["data", "a.parquet"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[0])["images"] == [f"({len(saved(picture(0))):,} bytes)"]
    for flags, count in [("", 3), ("--no_log_multimodal --output_dir private", 0)]:
        assert run(f"{data} {flags}")[0] == 0
        assert (
            Path("private" if flags else "run", "report.html").read_text().count('"data:image/jpeg;base64,/') == count
        )


@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_bad_image_stops_the_command_before_the_weights_load(run, monkeypatch, damage):
    data, path = write_data("jsonl"), Path("data/pictures/1 é.png")
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:500])
    monkeypatch.delattr("grpokit.trainer.load_model")
    status, _, err = run(f"--dataset_name {data}")
    assert status == 2
    assert "Image 1 in row 2 of train_dataset" in err
    assert "1 é.png" in err


@pytest.mark.parametrize("as_feature", [False, True])
def test_urls_are_fetched_only_on_request(run, as_feature):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    picture(0).save("data/a.png")
    with HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory="data")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.png"
        table = datasets.Dataset.from_dict({"prompt": ["a"] * 3, "image": [url] * 3})
        if as_feature:
            Path("rows").mkdir()
            pyarrow.parquet.write_table(table.cast_column("image", datasets.Image()).data.table, "rows/train.parquet")
            Path("rows/README.md").write_text("---\nlicense: mit\n---\n")
        else:
            table.to_json("rows/train.jsonl")
        status, _, err = run("--dataset_name rows")
        assert (status, asked) == (2, [])
        assert "--fetch_image_urls" in err
        status, _, err = run("--dataset_name rows --fetch_image_urls")
        server.shutdown()
    assert status == 0, err
    assert asked


def test_memory_does_not_grow_with_a_files_images(tmp_path):
    contents = [np.random.default_rng(row).bytes(2**18) for row in range(600)]
    table = pyarrow.table({"prompt": ["a"] * 600, "image": contents})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", write_batch_size=8)  # one group, of small pages
    tracemalloc.start()
    rows = load_rows(str(tmp_path / "a.parquet"), "train", DataOptions())
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2**22
    assert peak < 0.3 * sum(map(len, contents))
    assert [rows[row]["images"] for row in (599, 3)] == [[contents[599]], [contents[3]]]

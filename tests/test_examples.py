import pathlib
import re
import runpy

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def percentages(name, capsys):
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return [float(number) for number in re.findall(r"([\d.]+)%", capsys.readouterr().out)]


def test_finetune_onnx(capsys):
    clean, before, after = percentages("finetune_onnx.py", capsys)[:3]
    assert clean == 96.0  # 381 of 397, as in Brevitas
    assert after > max(before + 15, 85)

import numpy as np
import pytest

import jaxq
from jaxq import Spec
from tests.exporter.test_native import IMAGES, Plain
from tests.graphs import assert_close, fine_tune
from tests.support import peer


@pytest.fixture(scope="module", params=[(4, 4), (Spec(8, power_of_two=True),) * 2], ids=["4 bits", "8 bits"])
def exported(request):
    model = jaxq.quantize(Plain(), *request.param)
    fine_tune(model, [IMAGES], np.eye(3)[np.arange(6) % 3], rate=1e-2)
    model.eval()
    proto = jaxq.to_onnx(model, IMAGES[:1], channels_first=True)
    cleaned = peer("qonnx.util.cleanup").cleanup_model(peer("qonnx.core.modelwrapper").ModelWrapper(proto))
    return model, cleaned


def channels_last(wrapper):
    conversion = peer("qonnx.transformation.channels_last").ConvertToChannelsLastAndClean(make_input_channels_last=True)
    return peer("qonnx.util.cleanup").cleanup_model(wrapper.transform(conversion))


@pytest.mark.slow
def test_qonnx_cleans_converts_and_costs_it(exported):
    model, cleaned = exported
    cost = peer("qonnx.util.inference_cost").inference_cost(cleaned, discount_sparsity=False)["total_cost"]
    assert cost["total_bops"] == jaxq.bit_operations(model, IMAGES[:1])
    assert_close(jaxq.from_onnx(channels_last(cleaned).model)(IMAGES), model(IMAGES))


@pytest.mark.slow
def test_hls4ml_simulates_it(exported, tmp_path):
    hls4ml, (model, cleaned) = peer("hls4ml"), exported
    converted = channels_last(cleaned)
    config = hls4ml.utils.config_from_onnx_model(
        converted, granularity="name", backend="Vitis", default_precision="fixed<40,16>"
    )
    design = hls4ml.converters.convert_from_onnx_model(
        converted, str(tmp_path), hls_config=config, io_type="io_stream", backend="Vitis"
    )
    design.compile()
    assert_close(design.predict(IMAGES), model(IMAGES))

"""Turns a TorchScript model into a smaller, faster int8 TorchScript model."""

from . import extend
from .api import calibrate, prepare, quantize
from .config import Rule, load_recipe, save_recipe
from .custom.mappings import register_observed_custom_module_mapping, register_quantized_custom_module_mapping
from .data import ImageFormat, read_samples
from .driver.sharding import merge_calibration, sync_calibration
from .drop_in import (
    convert_dynamic_jit,
    convert_jit,
    fuse_conv_bn_jit,
    prepare_dynamic_jit,
    prepare_jit,
    quantize_dynamic_jit,
    quantize_jit,
    script_qconfig,
    script_qconfig_dict,
)
from .export import export_executorch, export_mobile, export_onnx, export_pt2, export_triton
from .hf.api import load_pretrained, quantize_pretrained
from .jit import load, script, trace
from .observers import (
    FixedQParamsObserver,
    HistogramObserver,
    MinMaxDynamicQuantObserver,
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
    PercentileObserver,
    PerChannelMinMaxObserver,
    PlaceholderObserver,
    RecordingObserver,
)
from .on_device import quantize_ondevice_dynamic_jit
from .options import Options
from .passes.backend import turbo_library as _turbo_library
from .passes.bridge import process as _process
from .passes.errors import (
    BudgetError,
    CalibrationError,
    ConfigError,
    JitquantError,
    JitquantWarning,
    ModelError,
    PassError,
    VerificationError,
)
from .qat.fake_quantize import FakeQuantize, get_default_qat_qconfig
from .qat.prepare import prepare_qat_jit
from .qat.switches import (
    disable_fake_quant,
    disable_observer,
    enable_fake_quant,
    enable_observer,
    freeze_bn_stats,
    update_bn_stats,
)
from .qconfig import (
    QConfig,
    QConfigDynamic,
    default_dynamic_qconfig,
    default_dynamic_quant_observer,
    default_histogram_observer,
    default_observer,
    default_per_channel_qconfig,
    default_per_channel_weight_observer,
    default_qconfig,
    default_weight_observer,
    float16_dynamic_qconfig,
    get_default_qconfig,
    per_channel_dynamic_qconfig,
)
from .reports import Comparison, Explanation, benchmark, compare, explain

__version__ = "0.1.0"

_turbo_library.load_if_built()
_process.release_threads_before_forks()

__all__ = [
    "BudgetError",
    "CalibrationError",
    "Comparison",
    "ConfigError",
    "Explanation",
    "FakeQuantize",
    "FixedQParamsObserver",
    "HistogramObserver",
    "ImageFormat",
    "JitquantError",
    "JitquantWarning",
    "MinMaxDynamicQuantObserver",
    "MinMaxObserver",
    "ModelError",
    "MovingAverageMinMaxObserver",
    "MovingAveragePerChannelMinMaxObserver",
    "Options",
    "PassError",
    "PerChannelMinMaxObserver",
    "PercentileObserver",
    "PlaceholderObserver",
    "QConfig",
    "QConfigDynamic",
    "RecordingObserver",
    "Rule",
    "VerificationError",
    "benchmark",
    "calibrate",
    "compare",
    "convert_dynamic_jit",
    "convert_jit",
    "default_dynamic_qconfig",
    "default_dynamic_quant_observer",
    "default_histogram_observer",
    "default_observer",
    "default_per_channel_qconfig",
    "default_per_channel_weight_observer",
    "default_qconfig",
    "default_weight_observer",
    "disable_fake_quant",
    "disable_observer",
    "enable_fake_quant",
    "enable_observer",
    "explain",
    "export_executorch",
    "export_mobile",
    "export_onnx",
    "export_pt2",
    "export_triton",
    "extend",
    "float16_dynamic_qconfig",
    "freeze_bn_stats",
    "fuse_conv_bn_jit",
    "get_default_qat_qconfig",
    "get_default_qconfig",
    "load",
    "load_pretrained",
    "load_recipe",
    "merge_calibration",
    "per_channel_dynamic_qconfig",
    "prepare",
    "prepare_dynamic_jit",
    "prepare_jit",
    "prepare_qat_jit",
    "quantize",
    "quantize_dynamic_jit",
    "quantize_jit",
    "quantize_ondevice_dynamic_jit",
    "quantize_pretrained",
    "read_samples",
    "register_observed_custom_module_mapping",
    "register_quantized_custom_module_mapping",
    "save_recipe",
    "script",
    "script_qconfig",
    "script_qconfig_dict",
    "sync_calibration",
    "trace",
    "update_bn_stats",
]

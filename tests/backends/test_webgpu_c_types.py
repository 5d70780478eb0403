"""The shortcut in cffi's parser gives the types that the whole header gives."""

import cffi.cparser
import pytest
from wgpu.backends.wgpu_native._ffi import ffi

from polytape_webgpu import _c_types


@pytest.mark.parametrize(
    "name", ["WGPULimits *", "WGPUAdapter[]", "uint64_t(void)", "void(WGPUDevice const *, size_t)"]
)
def test_a_type_is_parsed_without_the_other_typedefs(name, monkeypatch):
    monkeypatch.delitem(vars(ffi._parser), "_parse", raising=False)
    expected = ffi._parser.parse_type(name)
    _c_types.declare_only_named_typedefs()
    declared, parse = [], cffi.cparser.Parser._parse

    def counting(parser, source):
        declared.append(len(parser._declarations))
        return parse(parser, source)

    monkeypatch.setattr(cffi.cparser.Parser, "_parse", counting)
    assert ffi._parser.parse_type(name) == expected
    assert declared in ([0], [1])

// What the tables of quantised operators share. They work on *levels*: the integers of 8 bits as Q8, less 128
// if they are unsigned. passes/multiply_levels.cpp finds those under products.
#pragma once

#include "import/onnx/table.h"

namespace ingot::importer::onnx {

Value levels_of(const Value& x);  // any other type stays as it is

// A scale or zero point, which may be one for all, for each place along an axis, or have a shape that
// broadcasts.
Value per(const Value& parameter, const Value& x, int64_t axis);

// The input that is the zero point of integers of this type, as levels. Null if all of those are 0.
Value zero_level(Op op, int position, DType dtype);

// Each byte as several uint8 of so many bits along the last axis, the lowest first.
Value unpacked(const Value& bytes, int64_t bits);

// The weights [out, in] of a linear layer as the primitive Dequantize, if DequantizeLinear made them in a
// form that it has.
Value kept_narrow(Op op, const Value& weights);

}  // namespace ingot::importer::onnx

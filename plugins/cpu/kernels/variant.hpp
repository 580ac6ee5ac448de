// The kernels of the variant being compiled. kernels.hpp says what each does.
#pragma once

#include "kernels.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

extern const Kernels kKernels;

MatrixKernels float_matrix(bp_type type);
MatrixKernels quantized_matrix(bp_type type);
void quantize(const float *row, uint32_t columns, ActivationChunk *out, size_t chunk_stride);
void finish_strip(const Epilogue &epilogue);

void store_key_value(const CachedHead &head, uint32_t position, const float *key,
                     const float *value);
void attend(const AttentionBlock &block);

void normalize(const Norm &norm, const float *in, float *out);
void rotate(const Rotation &rotation, float scale, const float *in, float *out);
void elementwise(const bp_node &node, const float *x0, const float *x1, float *out, uint32_t width);
void top_k(const float *row, uint32_t width, uint32_t count, float *out);

} // namespace backplane::cpu::BP_CPU_VARIANT

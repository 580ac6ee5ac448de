// The kernels of the variant being compiled. kernels.hpp says what each does.
#pragma once

#include "kernels.hpp"

namespace backplane::cpu::BP_CPU_VARIANT {

extern const Kernels kKernels;
extern const ShortKernels kShortKernels;

MatrixKernels matrix(bp_type type);
MatrixKernels quantized_matrix(bp_type type); // of the families kLinear and kLevels
MatrixKernels codebook_matrix(bp_type type);  // of kCodebook and kTernary
void quantize(const float *row, uint32_t columns, ActivationChunk *out, size_t chunk_stride);
void finish_strip(const Epilogue &epilogue);

void store_key_value(const CachedHead &head, uint32_t position, const float *key,
                     const float *value);
void attend(const AttentionBlock &block);

void attend_both_ways(const EncoderBlock &block);
void store_latent(const LatentRows &rows, uint32_t index, uint32_t offset, const float *from,
                  uint32_t count);
void attend_latent(const LatentBlock &block);
void score_blocks(const IndexerBlock &block);

// Each token of a chunk takes two of the registers, which are twice as many with AVX-512.
constexpr uint32_t kDeltaTokens = BP_CPU_LANES == 16 ? kDeltaChunk : 6;

void convolve(const Convolution &convolution, float *out);
void delta_rule(const DeltaChunk &chunk);
void scan(const ScanChunk &chunk);

void normalize(const Norm &norm, const float *in, float *out);
void rotate(const Rotation &rotation, float scale, const float *in, float *out);
void elementwise(const bp_node &node, const float *x0, const float *x1, float *out, uint32_t width);
void add_scaled(const float *in, float factor, float *out, uint32_t width);
void hadamard(const bp_node &node, const float *signs, const float *in, float *out, uint32_t width);
void top_k(const float *row, uint32_t width, uint32_t count, float *out);

} // namespace backplane::cpu::BP_CPU_VARIANT

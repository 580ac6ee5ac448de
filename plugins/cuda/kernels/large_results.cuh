// How a block of the large matmul holds its sums, and how it writes them.
#pragma once

#include "matmul.cuh"

namespace backplane::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// One warp issues too few instructions to expand weights as fast as these tensor cores take them,
// so there are many warps. The ring leaves room to stage all results at once.
constexpr int kTiles = 1;
constexpr uint32_t kMaxStagedTokens = kBlockTokens;
constexpr bool kCanPair = true;
#else
// Two tiles share each load of tokens from shared memory.
constexpr int kTiles = 2;
constexpr uint32_t kMaxStagedTokens = 32;
constexpr bool kCanPair = false;
#endif

constexpr int kOctets = kBlockTokens / 8;
constexpr uint32_t kWarps = kLargeTiles / kTiles;
constexpr uint32_t kThreads = kWarps * kWarpSize;
constexpr uint32_t kWarpRows = kTiles * kTileRows;
constexpr uint32_t kRows = kLargeRows;

constexpr int kMediumOctets = kMediumTokens / 8;

template <int Octets>
using SumsOf = float[kTiles][Octets][4];
using Sums = SumsOf<kOctets>;

// `matrix` is that of this warp's rows.
template <int Octets>
BP_DEVICE void write_partial_sums(const LinearArguments &args, Batch batch,
                                  const PackedMatrix &matrix, const SumsOf<Octets> &sums) {
    // A lane loads the scales of two tokens in each 64.
    float2 scales[Octets / 8];
    BP_UNROLL
    for (int i = 0; i < Octets / 8; ++i) {
        scales[i] = args.scales ? reinterpret_cast<const float2 *>(
                                      args.scales + batch.first)[i * kWarpSize + lane_index()]
                                : float2{1, 1};
    }
    const float matrix_scale = matrix.range->scale;
    const uint32_t token_stride = gridDim.z * gridDim.y * kRows;
    float *corner = args.partial_sums + (batch.first + 2 * quad_lane()) * token_stride +
                    (blockIdx.z * gridDim.y + blockIdx.y) * kRows +
                    threadIdx.x / kWarpSize * kWarpRows + quad_index();
    BP_UNROLL
    for (int octet = 0; octet < Octets && 8 * octet < batch.count; ++octet) {
        const uint32_t lane = octet % 8 * 4 + quad_lane();
        const float both[] = {matrix_scale * __shfl_sync(kAllLanes, scales[octet / 8].x, lane),
                              matrix_scale * __shfl_sync(kAllLanes, scales[octet / 8].y, lane)};
        BP_UNROLL
        for (int i = 0; i < 4 * kTiles; ++i) {
            corner[(8 * octet + i % 2) * token_stride + i / 2 * 8] =
                sums[i / 4][octet][i % 4] * both[i % 2];
        }
    }
}

// Results pass through shared memory, where gates meet their rows and writes become contiguous.
// Each crew of eight warps then writes a pass of them at a time.
constexpr uint32_t kPassTokens = 32;
constexpr uint32_t kCrewThreads = 8 * kWarpSize;
constexpr uint32_t kPitch = kRows + 4; // spreads a quad's tokens over the banks

template <int Octets>
constexpr uint32_t kStagedTokens = 8 * Octets < kMaxStagedTokens ? 8 * Octets : kMaxStagedTokens;

// These come before the staged results in shared memory.
struct TokenScales {
    float sums[2][kBlockTokens]; // what those of the matmul and of its gate are multiplied by
    float inverse_output[kBlockTokens];
};

BP_DEVICE TokenScales &token_scales() {
    return *reinterpret_cast<TokenScales *>(shared_memory);
}

// `first_input` is the operand's row for the first token of the batch. It waits until no warp
// reads the ring any more.
BP_DEVICE void find_token_scales(const LinearArguments &args, const Matmul &matmul, Batch batch,
                                 uint32_t first_input, bool writes_scales) {
    const uint32_t member = min(threadIdx.x % kBlockTokens, batch.count - 1);
    const float scale = args.scales ? args.scales[first_input + member] : 1;
    const Ranges ranges{*matmul.main.range, *Ranges::of_gate(matmul)};
    const float output_scale =
        matmul.out.operand ? ranges.output_scale(args, matmul, first_input + member, scale) : 1;
    __syncthreads();
    if (threadIdx.x < kBlockTokens) {
        token_scales().sums[0][threadIdx.x] = scale * ranges.main.scale;
        token_scales().sums[1][threadIdx.x] = scale * ranges.gate.scale;
        token_scales().inverse_output[threadIdx.x] = inverse_of_power(output_scale);
        if (writes_scales) {
            matmul.out.scales[batch.first + member] = output_scale;
        }
    }
}

// Registers cannot be indexed, so each batch of staged tokens has its own code.
template <int Octets>
BP_DEVICE void stage_results(const SumsOf<Octets> &sums, uint32_t first_token, const float *scales,
                             float *staged) {
    float *corner =
        staged + 2 * quad_lane() * kPitch + threadIdx.x / kWarpSize * kWarpRows + quad_index();
    BP_UNROLL
    for (int first = 0; first < Octets; first += kStagedTokens<Octets> / 8) {
        if (8 * first != first_token) {
            continue;
        }
        BP_UNROLL
        for (int octet = 0; octet < kStagedTokens<Octets> / 8; ++octet) {
            const float2 scale =
                reinterpret_cast<const float2 *>(scales + 8 * (first + octet))[quad_lane()];
            BP_UNROLL
            for (int i = 0; i < 4 * kTiles; ++i) {
                corner[(8 * octet + i % 2) * kPitch + i / 2 * 8] =
                    sums[i / 4][first + octet][i % 4] * (i % 2 == 0 ? scale.x : scale.y);
            }
        }
    }
}

// Writes the results of one pass in 128 rows. A thread has four neighbouring rows for one token of
// each eight, chosen so that a warp stores contiguous bytes. So few warps hide no latency for each
// other, and therefore all 16 results go through each stage of the work together.
class ResultWriter {
public:
    // It asks for the residuals. `first_row` counts in the matmul, and `staged_row` in the block.
    BP_DEVICE ResultWriter(const Matmul &matmul, const uint32_t *order, Batch pass,
                           uint32_t first_row, uint32_t staged_row)
        : matmul_(matmul), pass_(pass), member_(matmul.out.operand ? quad_index() : crew_warp()),
          staged_row_(staged_row +
                      (matmul.out.operand ? 32 * quad_lane() + crew_warp() * 4 : 4 * lane_index())),
          row_(first_row + staged_row_),
          is_real_(row_ < matmul.out.width && !(matmul.gate.tiles && staged_row != 0)) {
        BP_UNROLL
        for (int i = 0; i < kTokens; ++i) {
            tokens_[i] = output_row(order, pass, min(member_ + 8 * i, pass.count - 1));
        }
        if (is_real_ && matmul.residual && is_in_fours()) {
            BP_UNROLL
            for (int i = 0; i < kTokens; ++i) {
                residuals_[i] = *reinterpret_cast<const float4 *>(matmul.residual + index(i));
            }
        }
    }

    BP_DEVICE void write(const float *staged) const {
        if (!is_real_) {
            return;
        }
        float sums[4 * kTokens];
        float gates[4 * kTokens];
        BP_UNROLL
        for (int i = 0; i < kTokens; ++i) {
            const auto *four =
                reinterpret_cast<const float4 *>(staged + (member_ + 8 * i) * kPitch + staged_row_);
            const float4 both[] = {four[0], matmul_.gate.tiles ? four[kRows / 8] : float4{}};
            memcpy(sums + 4 * i, both, sizeof(float4));
            memcpy(gates + 4 * i, both + 1, sizeof(float4));
        }
        const ValueForms &out = matmul_.out;
        finish(
            matmul_,
            [&](int i) { return pass_.expert * out.width + min(row_ + i % 4, out.width - 1); },
            sums, gates);

        if (out.operand) {
            auto *words =
                reinterpret_cast<uint32_t *>(out.operand) +
                operand_word(false, out.width / kSlabColumns, pass_.first + member_, row_);
            for_each_token([&](int i) {
                const float inverse =
                    token_scales().inverse_output[pass_.first % kBlockTokens + member_ + 8 * i];
                words[i * kOctetWords] =
                    to_halves(sums[4 * i] * inverse, sums[4 * i + 1] * inverse);
                words[i * kOctetWords + kWarpSize] =
                    to_halves(sums[4 * i + 2] * inverse, sums[4 * i + 3] * inverse);
            });
        } else if (is_in_fours()) {
            for_each_token([&](int i) {
                *reinterpret_cast<float4 *>(out.floats + index(i)) = {
                    sums[4 * i] + residuals_[i].x, sums[4 * i + 1] + residuals_[i].y,
                    sums[4 * i + 2] + residuals_[i].z, sums[4 * i + 3] + residuals_[i].w};
            });
        } else {
            for_each_token([&](int i) {
                BP_UNROLL
                for (int j = 0; j < 4; ++j) {
                    if (row_ + j < out.width) {
                        out.floats[index(i) + j] = with_residual(
                            matmul_, sums[4 * i + j], residual(matmul_, tokens_[i], row_ + j));
                    }
                }
            });
        }
    }

private:
    static constexpr int kTokens = kPassTokens / 8;

    static BP_DEVICE uint32_t crew_warp() { return threadIdx.x % kCrewThreads / kWarpSize; }

    BP_DEVICE bool is_in_fours() const {
        return matmul_.out.width % 4 == 0 && matmul_.factor_stride == 0;
    }

    BP_DEVICE size_t index(int i) const { return size_t{tokens_[i]} * matmul_.out.width + row_; }

    BP_DEVICE void for_each_token(auto body) const {
        BP_UNROLL
        for (int i = 0; i < kTokens; ++i) {
            if (member_ + 8 * i < pass_.count) {
                body(i);
            }
        }
    }

    const Matmul &matmul_;
    Batch pass_;
    uint32_t member_;
    uint32_t staged_row_;
    uint32_t row_;
    bool is_real_;
    uint32_t tokens_[kTokens];
    float4 residuals_[kTokens] = {};
};

// So that only the first pass waits for memory.
BP_DEVICE void prefetch_residuals(const Matmul &matmul, Batch batch, uint32_t first_row) {
    constexpr uint32_t kLineFloats = 32;
    const uint32_t row = first_row + threadIdx.x % (kRows / kLineFloats) * kLineFloats;
    for (uint32_t token = threadIdx.x / (kRows / kLineFloats);
         row < matmul.out.width && token < batch.count; token += kThreads / (kRows / kLineFloats)) {
        prefetch_line(matmul.residual + size_t{batch.first + token} * matmul.out.width + row);
    }
}

} // namespace backplane::cuda

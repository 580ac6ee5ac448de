// Matmuls with one token, and those of experts for so few tokens that each goes its own way.
//
// A block's work is a list of units: one or two tiles of the matrix, of its gate or of an expert.
// Its warps form teams that deal out the units, and the members of a team deal out a unit's slabs.
// Each warp converts the floats that its own slabs need, and a norm divides the sums, so no warp
// waits for another until the end.
#include "../usual_layouts.hpp"
#include "single_updates.cuh"

namespace backplane::cuda {
namespace {

enum class Experts { kNone, kApart, kSummed };

// The slabs that one warp takes, in their order.
template <int Tiles, bool SumsExperts>
class SlabWalk {
public:
    // `first_tile` is that of the block, in the matrix of this warp's team.
    BP_DEVICE SlabWalk(const LinearArguments &args, const PackedMatrix &matrix,
                       const std::byte *first_tile, uint32_t warp, uint32_t unit_count,
                       bool is_gated)
        : args_(args), first_tile_(first_tile), tile_bytes_(matrix.tile_bytes),
          scale_shift_(matrix.scale_shift), unit_count_(unit_count), gate_bit_(is_gated),
          unit_(warp >> args.single.team_bits), slab_(warp & (team_size() - 1)) {
        find_tile();
    }

    BP_DEVICE bool has_slab() const { return unit_ < unit_count_; }
    BP_DEVICE uint32_t unit() const { return unit_; }
    BP_DEVICE uint32_t column() const { return slab_ * kSlabColumns + 4 * lane_index(); }

    // The place of this warp's sums for the unit. Those of its first unit are the warp's own
    // number.
    BP_DEVICE uint32_t slot() const {
        return unit_ << args_.single.team_bits | (slab_ & (team_size() - 1));
    }

    // How many slabs of the unit this warp has taken.
    BP_DEVICE uint32_t turn() const { return slab_ >> args_.single.team_bits; }

    // Returns whether the unit has ended.
    BP_DEVICE bool advance() {
        slab_ += team_size();
        if (slab_ < args_.slab_count) {
            return false;
        }
        slab_ &= team_size() - 1;
        unit_ += warp_count() >> args_.single.team_bits;
        find_tile();
        return true;
    }

    template <class Slab>
    BP_DEVICE void load(Slab (&slabs)[Tiles]) const {
        BP_UNROLL
        for (int tile = 0; tile < Tiles; ++tile) {
            slabs[tile].load(settled(tile_ + tile * tile_bytes_), slab_,
                             {args_.slab_count, scale_shift_});
        }
    }

    // The team asks for its whole unit to be brought into the L2 cache.
    BP_DEVICE void prefetch_unit() const {
        if (has_slab() && slab_ == 0) {
            prefetch_range(tile_, Tiles * tile_bytes_);
        }
    }

private:
    BP_DEVICE uint32_t team_size() const { return 1 << args_.single.team_bits; }

    BP_DEVICE void find_tile() {
        if (has_slab()) {
            const uint32_t tiles = SumsExperts
                                       ? expert_of(args_.routing, blockIdx.z, unit_) *
                                             divide_up(args_.matmuls[0].out.width, kTileRows)
                                       : (unit_ >> gate_bit_) * Tiles;
            tile_ = first_tile_ + size_t{tiles} * tile_bytes_;
        }
    }

    const LinearArguments &args_;
    const std::byte *first_tile_;
    const std::byte *tile_ = nullptr;
    uint32_t tile_bytes_;
    const uint16_t &scale_shift_;
    uint32_t unit_count_;
    uint32_t gate_bit_;
    uint32_t unit_;
    uint32_t slab_;
};

// Takes a warp through its slabs, of which it has at least one. It leaves each unit's sums in
// `by_slot`, and returns this lane's part of the input's sum of squares.
template <class Slab, int Tiles, Experts Kind>
BP_DEVICE float multiply(const LinearArguments &args,
                         SlabWalk<Tiles, Kind == Experts::kSummed> walk, InputSlab *inputs,
                         float *by_slot, auto once_input_exists) {
    const RowInput &row = args.row;
    const auto load_gains = [&] {
        return Kind == Experts::kNone && row.gain && walk.column() < row.width
                   ? __ldg(reinterpret_cast<const float4 *>(row.gain + walk.column()))
                   : float4{1, 1, 1, 1};
    };
    const auto load_inputs = [&] {
        const float *floats =
            row.floats + row.width * (Kind == Experts::kSummed
                                          ? blockIdx.z * args.routing.chosen + walk.unit()
                                      : Kind == Experts::kApart ? blockIdx.z
                                                                : 0);
        return walk.column() < row.width ? *reinterpret_cast<const float4 *>(floats + walk.column())
                                         : float4{};
    };

    Slab slabs[Tiles];
    walk.load(slabs);
    float4 gains = load_gains();
    once_input_exists();
    float4 x = load_inputs();

    float squares = 0;
    float sums[Tiles][2] = {};
    bool converts = true;
#pragma unroll 1
    for (;;) {
        InputSlab &input = inputs[args.single.kept_inputs > 1 ? walk.turn() : 0];
        const float share =
            Kind == Experts::kSummed ? share_of(args.routing, blockIdx.z, walk.unit()) : 1;
        if (converts) {
            squares +=
                walk.slot() < warp_count() ? x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w : 0;
            __syncwarp();
            convert<Slab::kIsQuantized>(
                {x.x * gains.x, x.y * gains.y, x.z * gains.z, x.w * gains.w}, input);
            __syncwarp();
        }
        if constexpr (Slab::kIsQuantized) {
            add_quants(input, slabs, sums);
        } else {
            add_floats(input, slabs, sums);
        }

        const uint32_t slot = walk.slot();
        const bool has_ended = walk.advance();
        converts = converts && !(has_ended && args.single.kept_inputs != 0);
        if (walk.has_slab()) {
            walk.load(slabs);
            if (converts) {
                gains = load_gains();
                x = load_inputs();
            }
        }
        if (has_ended) {
            BP_UNROLL
            for (int i = 0; i < Tiles * 2; ++i) {
                const float sum = reduce_lanes<4>(sums[i / 2][i % 2], Sum{});
                sums[i / 2][i % 2] = 0;
                if (quad_lane() == 0) {
                    by_slot[slot * Tiles * kTileRows + 8 * i + quad_index()] = share * sum;
                }
            }
            if (!walk.has_slab()) {
                return squares;
            }
        }
    }
}

// Grid: blocks of rows; with experts whose results stay apart, the choices; with experts, the
// tokens. Shared memory: the InputSlabs of each warp, and then the sums as [unit][member][row].
template <int Tiles, Experts Kind, bool TakesAny, bool TakesUpdates>
BP_DEVICE void linear_single(const LinearArguments &args) {
    constexpr uint32_t kRows = Tiles * kTileRows;
    constexpr bool kSums = Kind == Experts::kSummed;
    const SingleShape &shape = args.single;
    uint32_t expert = 0;
    if constexpr (Kind == Experts::kApart) {
        await_previous_kernel(); // the weights are not known before
        expert = expert_of(args.routing, blockIdx.z, blockIdx.y);
    }
    release_next_kernel();
    if (TakesUpdates && !args.matmuls[0].out.floats && blockIdx.x < args.matmuls[0].block_count) {
        reduce_single(args);
        return;
    }

    uint32_t block = blockIdx.x;
    const Matmul &matmul = Kind == Experts::kNone ? find_matmul(args, block) : args.matmuls[0];
    const bool is_gated = !kSums && matmul.gate.tiles;
    const uint32_t warp = warp_index();
    const PackedMatrix &matrix =
        is_gated && (warp >> shape.team_bits) % 2 != 0 ? matmul.gate : matmul.main;
    const uint32_t first_row = block * shape.groups * kRows;
    const uint32_t rows = min(shape.groups * kRows, matmul.out.width - first_row);
    const uint32_t units_per_group = kSums ? args.routing.chosen : is_gated ? 2 : 1;
    const auto start_walk = [&] {
        return SlabWalk<Tiles, kSums>(
            args, matrix, tile_at(matrix, matmul.out.width, expert, first_row / kTileRows), warp,
            divide_up(rows, kRows) * units_per_group, is_gated);
    };
    uint32_t place = threadIdx.x; // of the row that this thread finishes
    uint32_t row = first_row + place;
    const uint32_t first_result =
        (Kind == Experts::kNone ? 0 : blockIdx.z * gridDim.y + blockIdx.y) * matmul.out.width;

    const uint32_t own_inputs = max(shape.kept_inputs, 1U);
    auto *inputs = reinterpret_cast<InputSlab *>(shared_memory);
    auto *by_slot = reinterpret_cast<float *>(inputs + warp_count() * own_inputs);
    __shared__ Ranges ranges;
    __shared__ float squares_by_warp[kMaxSingleWarps];
    __shared__ float residuals[kMaxSingleWarps * kWarpSize];
    ranges.start_loading(matmul);
    if (!kSums && matmul.main.bias && threadIdx.x < rows) {
        prefetch_near(matmul.main.bias + expert * matmul.out.width + row);
        if (is_gated && matmul.gate.bias) {
            prefetch_near(matmul.gate.bias + expert * matmul.out.width + row);
        }
    }
    const auto has_updates = [&] { return TakesUpdates && is_updated(args, matmul); };
    __shared__ uint32_t ended_warps;
    if constexpr (kSums) {
        // The matmul before a sum starts it only once the routes are known. If another kernel came
        // between, they might not be, and this would merely fetch the wrong weights.
        start_walk().prefetch_unit();
        if (matmul.main.bias && warp < args.routing.chosen && lane_index() < rows) {
            prefetch_near(matmul.main.bias +
                          expert_of(args.routing, blockIdx.z, warp) * matmul.out.width + first_row +
                          lane_index());
        }
        await_previous_kernel();
    }
    const auto once_input_exists = [&] {
        if (has_updates()) { // Any sooner, this would hold up the first weights.
            if (threadIdx.x < rows) {
                prefetch_expansions(args, matmul, row);
                prefetch_near(args.updates.step_stamp);
            }
            ended_warps = 0;
            __syncthreads();
        }
        if constexpr (Kind == Experts::kNone) {
            await_previous_kernel();
        }
        if (matmul.residual && threadIdx.x < rows) {
            start_copy(residuals + threadIdx.x, matmul.residual + first_result + row);
        }
    };

    float squares = 0;
    if (const auto walk = start_walk(); walk.has_slab()) {
        with_slab_type<FloatLoads::kOnce>(matrix.layout, [&]<class Slab>(Slab) {
            if constexpr (TakesAny || is_usual(Slab::kType)) {
                squares = multiply<Slab, Tiles, Kind>(args, walk, inputs + warp * own_inputs,
                                                      by_slot, once_input_exists);
            } else {
                __builtin_unreachable();
            }
        });
    } else {
        once_input_exists();
    }
    const bool normalizes = Kind == Experts::kNone && args.row.gain;
    if (normalizes && warp >> shape.team_bits == 0) {
        squares = reduce_lanes(squares, Sum{});
        if (lane_index() == 0) {
            squares_by_warp[warp] = squares;
        }
    }

    // The warps that end first finish the rows, and make their updates while the others go on.
    float2 updates{};
    if (has_updates()) {
        const uint32_t turn = lane_index() == 0 ? atomicAdd(&ended_warps, 1) : 0;
        place = __shfl_sync(kAllLanes, turn, 0) * kWarpSize + lane_index();
        row = first_row + place;
        if (place - lane_index() < rows) {
            updates = await_updates(args, matmul, min(row, matmul.out.width - 1));
        }
    }
    await_copies();
    __syncthreads();
    if (place / kWarpSize * kWarpSize >= rows) {
        return;
    }

    float scale = 1;
    if (normalizes) {
        const float total = reduce_lanes(
            lane_index() >> shape.team_bits == 0 ? squares_by_warp[lane_index()] : 0, Sum{});
        scale = rsqrtf(__fdividef(total, args.row.width) + args.row.epsilon);
    }
    if (place >= rows) {
        return;
    }
    const uint32_t first_slot = place / kRows * units_per_group << shape.team_bits;
    auto [sum, gate] = add_up(by_slot + first_slot * kRows + place % kRows, kRows,
                              (kSums ? units_per_group : 1) << shape.team_bits, is_gated);
    sum *= scale * ranges.main.scale;
    if constexpr (kSums) {
#pragma unroll 4
        for (uint32_t choice = 0; matmul.main.bias && choice < args.routing.chosen; ++choice) {
            sum += share_of(args.routing, blockIdx.z, choice) *
                   __ldg(matmul.main.bias +
                         expert_of(args.routing, blockIdx.z, choice) * matmul.out.width + row);
        }
    } else {
        gate *= scale * ranges.gate.scale;
        if constexpr (TakesUpdates) {
            sum += scale * updates.x;
            gate += scale * updates.y;
        }
        sum = finish(matmul, expert * matmul.out.width + row, sum, gate);
    }
    matmul.out.floats[first_result + row] =
        with_residual(matmul, sum, matmul.residual ? residuals[place] : 0);
}

} // namespace

// Named for the rows of a unit, and for their one token.
#define BP_LINEAR_SINGLE(name, tiles, experts)                                                     \
    BP_KERNEL(name, LinearArguments, kMaxSingleWarps *kWarpSize, 1) {                              \
        linear_single<tiles, Experts::experts, false, false>(args);                                \
    }                                                                                              \
    BP_KERNEL(name##_any, LinearArguments, kMaxSingleWarps *kWarpSize, 1) {                        \
        linear_single<tiles, Experts::experts, true, Experts::experts == Experts::kNone>(args);    \
    }

// The forms for any layout take updates too.
BP_KERNEL(linear_16x1_updated, LinearArguments, kMaxSingleWarps *kWarpSize, 1) {
    linear_single<1, Experts::kNone, false, true>(args);
}
BP_KERNEL(linear_32x1_updated, LinearArguments, kMaxSingleWarps *kWarpSize, 1) {
    linear_single<2, Experts::kNone, false, true>(args);
}

BP_LINEAR_SINGLE(linear_16x1, 1, kNone)
BP_LINEAR_SINGLE(linear_32x1, 2, kNone)
BP_LINEAR_SINGLE(experts_32x1, 2, kApart)
BP_LINEAR_SINGLE(summed_experts_16x1, 1, kSummed)
BP_LINEAR_SINGLE(summed_experts_32x1, 2, kSummed)

} // namespace backplane::cuda

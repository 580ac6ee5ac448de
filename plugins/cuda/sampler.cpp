#include "sampler.hpp"

#include "sample_arguments.hpp"

namespace backplane::cuda {
namespace {

// Copies the rows, with all that they point to, to the card. That happens beside the step that is
// running, so it costs the card no time.
const RowSampling *send_rows(Session &session, std::span<const bp_sampling> rows, uint32_t width,
                             Flight &flight) {
    const size_t mask_words = divide_up(width, 32U);
    size_t bytes = sizeof(RowSampling) * rows.size();
    size_t total = bytes;
    for (const bp_sampling &row : rows) {
        total += sizeof(bp_adjustment) * row.adjustment_count +
                 (row.mask ? sizeof(uint32_t) * mask_words : 0);
    }
    std::byte *packed = flight.sampling.reserve(session.context(), total);
    if (flight.sampling_on_card.size() < total) {
        flight.sampling_on_card = DeviceMemory(session.context(), flight.sampling.size());
    }
    const auto pack = [&]<class Element>(const Element *elements, size_t count) {
        std::copy_n(elements, count, reinterpret_cast<Element *>(packed + bytes));
        return flight.sampling_on_card.pointer<Element>(
            std::exchange(bytes, bytes + count * sizeof(Element)));
    };
    std::ranges::transform(
        rows, reinterpret_cast<RowSampling *>(packed), [&](const bp_sampling &row) {
            return RowSampling{.temperature = row.temperature,
                               .top_k = row.top_k,
                               .top_p = row.top_p,
                               .min_p = row.min_p,
                               .draw = row.draw,
                               .adjustment_count = row.adjustment_count,
                               .adjustments = pack(row.adjustments, row.adjustment_count),
                               .mask = row.mask ? pack(row.mask, mask_words) : nullptr};
        });
    session.copy_beside(flight.sampling_on_card.address(), packed, total);
    return flight.sampling_on_card.pointer<RowSampling>();
}

} // namespace

Sampler::Sampler(const Session &session, const bp_node &node)
    : node_(node), kernel_(session.card().kernel("sample", "sample")) {}

void Sampler::launch(const Frame &frame, std::span<const bp_sampling> rows, Flight &flight) const {
    const ValueForms logits = frame.value(node_.inputs[0]);
    if (logits.rows == 0) {
        return;
    }
    // A slice has at least a group for each warp, and a multiprocessor holds one block.
    const uint32_t groups = divide_up(logits.width, kSampleGroup);
    const uint32_t slices =
        std::clamp(frame.session.card().multiprocessors() / logits.rows, 1U,
                   std::min(kMaxSampleSlices, divide_up(groups, kSampleThreads / kWarpSize)));
    frame.session.launch(
        kernel_, {{logits.rows, slices, 1}, kSampleThreads},
        SampleArguments{.logits = logits.floats,
                        .width = logits.width,
                        .rows = send_rows(frame.session, rows, logits.width, flight),
                        .slices = frame.workspace<SampleSlice>(),
                        .group_keys = frame.workspace<unsigned long long>(
                            sizeof(SampleSlice) * kMaxSampleSlices * logits.rows),
                        .arrivals = frame.counters,
                        .choices = frame.step.choices,
                        .out = frame.value(node_.output).floats});
}

} // namespace backplane::cuda

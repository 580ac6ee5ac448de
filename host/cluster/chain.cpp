#include "chain.hpp"

#include <utility>

#include "step_message.hpp"

namespace backplane::cluster {

Chain::~Chain() {
    while (!in_flight_.empty()) {
        Chain::wait();
    }
    first_.stop();
}

Capacity Chain::capacity() const {
    Capacity capacity = first_.pipeline().capacity();
    capacity.stages = static_cast<uint32_t>(first_.world().size());
    capacity.can_run_ahead = false;
    return capacity;
}

// The outputs are asked for first, so that the last rank never waits for us while we wait for it.
void Chain::submit(uint32_t subgraph, const bp_step &step) {
    const Graph &graph = first_.slice().model.graph;
    std::vector<Receipt> receipts;
    for (size_t index = 0; const Port &port : graph.subgraphs[subgraph].outputs) {
        const size_t count = size_t{step.output_rows[index]} * graph.values[port.value].width;
        receipts.emplace_back(first_.world().size() - 1, std::span(step.outputs[index++], count));
    }
    first_.run(pack_step(first_.slice().model, {subgraph, step, std::exchange(copies_, {})}));
    in_flight_.push_back(std::move(receipts));
}

void Chain::wait() {
    for (Receipt &receipt : in_flight_.front()) {
        receipt.wait();
    }
    in_flight_.pop_front();
}

} // namespace backplane::cluster

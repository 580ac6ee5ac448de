#include "step_inputs.hpp"

#include <algorithm>
#include <stdexcept>

namespace backplane {
namespace {

// Calls `visit` with each token of the run that lies in a tile: its row in the run, the tile, and
// its place in the tile.
template <class Visit>
void for_image_tokens(const StepRun &run, Visit visit) {
    for (const PlacedTile &placed : run.conditions.tiles) {
        const size_t end = std::min(placed.end(), run.first + run.tokens.size());
        for (size_t position = std::max<size_t>(placed.position, run.first); position < end;
             ++position) {
            visit(position - run.first, placed, position - placed.position);
        }
    }
}

// In M-RoPE (Wang et al., 2024) a token has a time, a row and a column, which are equal in text.
// A tile takes as much time as its longer side.
void write_coordinates(const StepRun &run, std::span<float> rows) {
    auto tile = run.conditions.tiles.begin();
    const auto end = run.conditions.tiles.end();
    size_t saved = 0; // by the tiles so far
    for (size_t position = run.first; !rows.empty(); ++position, rows = rows.subspan(3)) {
        for (; tile != end && tile->end() <= position; ++tile) {
            const ImageSize grid = tile->tile.tokens;
            saved += grid.area() - std::max(grid.width, grid.height);
        }
        const bool is_inside = tile != end && tile->position <= position;
        const size_t place = is_inside ? position - tile->position : 0;
        const size_t width = is_inside ? tile->tile.tokens.width : 1;
        const size_t time = position - place - saved;
        const size_t coordinates[] = {time, time + place / width, time + place % width};
        std::ranges::transform(coordinates, rows.begin(),
                               [](size_t number) { return static_cast<float>(number); });
    }
}

void write_image_rows(const std::string &port, const StepRun &run, std::span<float> rows) {
    const size_t width = rows.size() / run.tokens.size();
    std::ranges::fill(rows, port == kept_port ? 1.0f : 0.0f);
    for_image_tokens(run, [&](size_t row, const PlacedTile &placed, size_t place) {
        if (port == kept_port) {
            rows[row] = 0;
        } else if (port == ahead_port) {
            const size_t ahead = placed.tile.tokens.area() - 1 - place;
            if (row + ahead >= run.tokens.size()) {
                throw std::logic_error("a step ends within an image whose tokens see each other");
            }
            rows[row] = static_cast<float>(ahead);
        } else if (placed.rows) {
            std::copy_n(&placed.rows->at(port).at(place * width), width, &rows[row * width]);
        } else {
            throw std::logic_error("a step has tokens of an image that was not encoded");
        }
    });
}

} // namespace

StepInputs::StepInputs(const ModelGraph &model)
    : variants_(model.variants), token_inputs_(model.token_inputs), adapters_(model.adapters) {
    if (!model.graph.inputs.empty()) {
        values_ = model.graph.values;
    }
    for (const Subgraph &subgraph : model.graph.subgraphs) {
        has_coordinates_ |= std::ranges::count(subgraph.inputs, coordinates_port, &Port::name) != 0;
    }
    history_group_ = std::ranges::find(model.page_groups, PageGroup{}) - model.page_groups.begin();
    if (reads_tokens() && history_group_ == model.page_groups.size()) {
        throw std::logic_error("a model that reads earlier tokens needs a layer that sees all");
    }
}

float StepInputs::mask_for(const StepRun &run, size_t adapter) const {
    const std::vector<float> &asked = run.conditions.adapter_scales;
    const float usual = adapters_.scales[adapter];
    return (asked.empty() ? usual : asked[adapter]) / folded_scale(usual);
}

uint32_t StepInputs::variant_for(std::span<const StepRun> runs) const {
    bool needs_images = false;
    bool fills_head = false;
    bool are_all_off = true;
    bool are_all_on = true;
    for (const StepRun &run : runs) {
        fills_head |= run.next_token && variants_.back().fills_head;
        for (const PlacedTile &placed : run.conditions.tiles) {
            const size_t first = has_coordinates_ ? 0 : run.first;
            needs_images |= placed.overlaps(first, run.first + run.tokens.size() - first);
        }
        for (size_t adapter = 0; adapter < adapters_.scales.size(); ++adapter) {
            are_all_off &= mask_for(run, adapter) == 0;
            are_all_on &= mask_for(run, adapter) == 1;
        }
    }
    const Variant wanted{needs_images,
                         are_all_off  ? AdapterUse::none
                         : are_all_on ? AdapterUse::all
                                      : AdapterUse::by_row,
                         fills_head};
    const auto found = std::ranges::find(variants_, wanted);
    if (found == variants_.end()) {
        throw std::logic_error("the model was not loaded for the step's images or adapters");
    }
    return static_cast<uint32_t>(found - variants_.begin());
}

void StepInputs::reserve(const Subgraph &ports, size_t token_count, const Sequences &sequences) {
    matrices_.resize(std::max(matrices_.size(), ports.inputs.size()));
    pointers_.resize(matrices_.size());
    for (size_t index = 0; index < ports.inputs.size(); ++index) {
        std::vector<float> &matrix = matrices_[index];
        const size_t width = values_[ports.inputs[index].value].width;
        matrix.resize(std::max(matrix.size(), token_count * width));
        pointers_[index] = matrix.data();
    }
    if (reads_tokens()) {
        history_.resize(size_t{sequences.pool(history_group_).size()} * BP_PAGE_TOKENS);
    }
}

const float *const *StepInputs::fill(const Subgraph &ports, std::span<const StepRun> runs,
                                     const Sequences &sequences, std::span<const PageCopy> copies) {
    if (reads_tokens()) {
        remember(runs, sequences, copies);
    }
    for (size_t index = 0; index < ports.inputs.size(); ++index) {
        const Port &port = ports.inputs[index];
        std::span<float> rows = matrices_[index];
        for (const StepRun &run : runs) {
            const size_t count = run.tokens.size() * values_[port.value].width;
            fill_run(port.name, run, sequences, rows.first(count));
            rows = rows.subspan(count);
        }
    }
    return pointers_.data();
}

void StepInputs::fill_run(const std::string &port, const StepRun &run, const Sequences &sequences,
                          std::span<float> rows) const {
    const size_t width = rows.size() / run.tokens.size();
    if (const auto input = std::ranges::find(token_inputs_, port, &TokenInput::port);
        input != token_inputs_.end()) {
        std::vector<int32_t> recent;
        for (uint32_t row = 0; row < run.tokens.size(); ++row) {
            const uint32_t position = run.first + row;
            recent.clear();
            for (size_t at = position - std::min(position, input->lookback); at <= position; ++at) {
                recent.push_back(history_[history_slot(sequences, run.sequence, at)]);
            }
            input->fill(recent, position, rows.subspan(row * width, width));
        }
    } else if (const auto mask = adapters_.masks.find(port); mask != adapters_.masks.end()) {
        auto out = rows.begin();
        for (size_t adapter = 0; adapter < mask->second.size(); ++adapter) {
            out = std::fill_n(out, mask->second[adapter], mask_for(run, adapter));
        }
        while (out != rows.end()) {
            out = std::copy_n(rows.begin(), width, out);
        }
    } else if (port == next_token_port) {
        std::ranges::transform(run.tokens.subspan(1), rows.begin(), [](int32_t token) {
            return static_cast<float>(std::max(token, 0));
        });
        rows.back() = static_cast<float>(run.next_token.value_or(0));
    } else if (port == coordinates_port) {
        write_coordinates(run, rows);
    } else if (const std::string prefix = std::string(coordinates_port) + " at ";
               port.starts_with(prefix)) { // the positions that another port gives
        std::vector<float> positions(run.tokens.size());
        fill_run(port.substr(prefix.size()), run, sequences, positions);
        for (size_t row = 0; row < positions.size(); ++row) {
            StepRun there = run;
            there.first = static_cast<uint32_t>(positions[row]);
            write_coordinates(there, rows.subspan(row * width, width));
        }
    } else {
        write_image_rows(port, run, rows);
    }
}

size_t StepInputs::history_slot(const Sequences &sequences, uint32_t sequence,
                                size_t position) const {
    const size_t page = sequences.pages(sequence, history_group_)[position / BP_PAGE_TOKENS];
    return page * BP_PAGE_TOKENS + position % BP_PAGE_TOKENS;
}

void StepInputs::remember(std::span<const StepRun> runs, const Sequences &sequences,
                          std::span<const PageCopy> copies) {
    for (const auto &[group, from, to] : copies) {
        if (group == history_group_) {
            std::copy_n(&history_[size_t{from} * BP_PAGE_TOKENS], BP_PAGE_TOKENS,
                        &history_[size_t{to} * BP_PAGE_TOKENS]);
        }
    }
    for (const StepRun &run : runs) {
        for (size_t position = run.first; const int32_t token : run.tokens) {
            history_[history_slot(sequences, run.sequence, position++)] = token;
        }
    }
}

} // namespace backplane

// Gives a model's graph the limits, the page counts and the hints that a layout calls for.
#pragma once

#include "layout.hpp"

namespace backplane {

// A seat is what one more sequence in a step needs: a row of logits, a recurrent state, and this
// many pages for a short text.
constexpr uint32_t pages_per_seat = 4;

// Returns how many sequences the cache is sized for.
uint32_t cached_sequences(const EngineOptions &options, const Layout &layout);

// Returns the pages of a shared cache.
uint32_t shared_pages(const EngineOptions &options, const Layout &layout);

uint32_t page_count(const PlacementTask &task, const Layout &layout, const PageGroup &group,
                    const GraphLimits &limits);

// A step has up to `batch` tokens.
Graph sized_graph(const PlacementTask &task, const Layout &layout, uint32_t batch);

// Returns how many of the pages for states are for their history.
uint32_t history_pages(const ModelGraph &model, const Layout &layout);

} // namespace backplane

// An Earley parser whose rows are shared.
//
// A row holds what the parser waits for at a place between two terminals, and its items name the
// rows in which their rules began. So a row is the whole state of the parser. Equal rows have one
// number, and the row after each terminal is remembered, which makes looking ahead cheap and leaves
// nothing to undo.
#pragma once

#include <ranges>

#include "request_budget.hpp"
#include "rules.hpp"

namespace backplane::grammar {

class Chart {
public:
    using Row = uint32_t;
    using Slot = uint32_t; // a terminal that a row waits for

    static constexpr Row first_row = 0;

    Chart(const Rules &rules, Budget &budget, RequestBudget &request);

    // Whether the text up to this row is complete.
    bool accepts(Row row) const { return rows_[row].accepts; }

    auto slots(Row row) const {
        return std::views::iota(rows_[row].first_slot, rows_[row].end_slot);
    }
    const Rules::Definition &terminal(Slot slot) const {
        return rules_.symbols[slots_[slot].symbol];
    }

    // Returns the row after terminals that all end at the same place.
    Row scan(std::span<const Slot> finished);

private:
    struct Item {
        Symbol symbol; // what it waits for
        uint32_t next; // the position in Rules::bodies at which it then goes on
        Row origin;

        auto operator<=>(const Item &) const = default;
    };

    struct RowData {
        std::span<const Item> kernel; // the items that began earlier, which decide the others
        std::span<const Item> items;  // in the order of their symbols
        size_t first_item;            // among those of all rows
        Slot first_slot;
        Slot end_slot;
        bool accepts;
    };

    struct SlotData {
        Symbol symbol;
        Row next;
        std::span<const Item> items;
    };

    std::span<const Item> waiting_for(Symbol symbol, Row row) const;
    Item skip_tail_calls(Item item) const;
    Row advance();
    Row add_row(bool accepts);

    const Rules &rules_;
    Budget &budget_;
    RequestBudget &request_;
    std::vector<RowData> rows_;
    std::vector<SlotData> slots_;
    InternTable table_;
    Arena arena_;

    // These serve the row that is being made. An entry that equals `visit_` is marked.
    uint64_t visit_ = 0;
    std::vector<uint64_t> completed_; // for each item of all rows
    std::vector<uint64_t> predicted_; // for each symbol
    std::vector<Item> moving_;
    std::vector<Item> items_;
};

} // namespace backplane::grammar

#include "chart.hpp"

#include <utility>

namespace backplane::grammar {

Chart::Chart(const Rules &rules, Budget &budget, RequestBudget &request)
    : rules_(rules), budget_(budget), request_(request), predicted_(rules.symbols.size()) {
    moving_ = {{rules.top, rules.alternatives[rules.symbols[rules.top].value], first_row}};
    advance();
}

std::span<const Chart::Item> Chart::waiting_for(Symbol symbol, Row row) const {
    const auto found = std::ranges::equal_range(rows_[row].items, symbol, {}, &Item::symbol);
    return {found.begin(), found.end()};
}

// An item that waits for the last symbol of its rule can go on where the rule's only caller does.
// This is Leo's optimization: right recursion then takes neither time nor new rows.
Chart::Item Chart::skip_tail_calls(Item item) const {
    for (uint32_t after = rules_.bodies[item.next];
         after >= Rules::end_mark && after - Rules::end_mark != rules_.top;
         after = rules_.bodies[item.next]) {
        budget_.spend(1);
        const std::span<const Item> callers = waiting_for(after - Rules::end_mark, item.origin);
        if (callers.size() != 1) {
            break;
        }
        item = {item.symbol, callers[0].next, callers[0].origin};
    }
    return item;
}

Chart::Row Chart::scan(std::span<const Slot> finished) {
    if (finished.size() == 1 && slots_[finished[0]].next != InternTable::absent) {
        return slots_[finished[0]].next;
    }
    moving_.clear();
    for (const Slot slot : finished) {
        moving_.insert(moving_.end(), slots_[slot].items.begin(), slots_[slot].items.end());
    }
    const Row row = advance();
    if (finished.size() == 1) {
        slots_[finished[0]].next = row;
    }
    return row;
}

// Moves the items of `moving_` past their symbols, and so on for each rule that this completes.
Chart::Row Chart::advance() {
    ++visit_;
    items_.clear();
    bool accepts = false;
    while (!moving_.empty()) {
        budget_.spend(2);
        const Item item = moving_.back();
        moving_.pop_back();
        const uint32_t symbol = rules_.bodies[item.next];
        if (symbol < Rules::end_mark) {
            const Item moved = {symbol, item.next + 1, item.origin};
            items_.push_back(skip_tail_calls(moved));
            if (rules_.symbols[symbol].matches_empty) {
                moving_.push_back(moved);
            }
        } else if (symbol - Rules::end_mark == rules_.top) {
            accepts = true;
        } else {
            const RowData &origin = rows_[item.origin];
            const std::span<const Item> callers =
                waiting_for(symbol - Rules::end_mark, item.origin);
            const auto offset = static_cast<size_t>(callers.data() - origin.items.data());
            if (std::exchange(completed_[origin.first_item + offset], visit_) != visit_) {
                moving_.insert(moving_.end(), callers.begin(), callers.end());
            }
        }
    }
    std::ranges::sort(items_);
    items_.erase(std::unique(items_.begin(), items_.end()), items_.end());

    uint64_t hash = accepts;
    for (const Item &item : items_) {
        hash = mix(mix(hash, item.symbol), uint64_t{item.next} << 32 | item.origin);
    }
    Row row = table_.find(hash, [&](Row known) {
        return rows_[known].accepts == accepts && std::ranges::equal(rows_[known].kernel, items_);
    });
    if (row == InternTable::absent) {
        row = add_row(accepts);
        table_.insert(hash, row);
    }
    return row;
}

// Adds to the kernel in `items_` the beginnings of all the rules that it waits for.
Chart::Row Chart::add_row(bool accepts) {
    const auto row = static_cast<Row>(rows_.size());
    const std::span<const Item> kernel = arena_.keep<Item>(items_);
    for (size_t index = 0; index < items_.size(); ++index) {
        budget_.spend(4);
        const Symbol symbol = items_[index].symbol;
        const Rules::Definition &rule = rules_.symbols[symbol];
        if (rule.kind != Rules::Kind::rule || std::exchange(predicted_[symbol], visit_) == visit_) {
            continue;
        }
        for (uint32_t position : std::span(rules_.alternatives).subspan(rule.value, rule.count)) {
            while (rules_.bodies[position] < Rules::end_mark) {
                const Symbol part = rules_.bodies[position++];
                items_.push_back({part, position, row});
                if (!rules_.symbols[part].matches_empty) {
                    break;
                }
            }
        }
    }
    request_.take_items(items_.size());
    std::ranges::sort(items_, {}, &Item::symbol);
    const std::span<const Item> items = arena_.keep<Item>(items_);

    const auto first_slot = static_cast<Slot>(slots_.size());
    for (size_t first = 0, end = 0; first < items.size(); first = end) {
        const Symbol symbol = items[first].symbol;
        while (end < items.size() && items[end].symbol == symbol) {
            ++end;
        }
        if (rules_.symbols[symbol].kind != Rules::Kind::rule) {
            slots_.push_back({symbol, InternTable::absent, items.subspan(first, end - first)});
        }
    }
    rows_.push_back(
        {kernel, items, completed_.size(), first_slot, static_cast<Slot>(slots_.size()), accepts});
    completed_.resize(completed_.size() + items.size());
    return row;
}

} // namespace backplane::grammar

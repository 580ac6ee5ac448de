// Holds a device's outputs against the reference's.
#pragma once

#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "graph.hpp"
#include "reference.hpp"

namespace backplane::check {

// The device broke the contract.
class Mismatch : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};

template <typename... Arguments>
void require(bool holds, fmt::format_string<Arguments...> problem, Arguments &&...arguments) {
    if (!holds) {
        throw Mismatch(fmt::format(problem, std::forward<Arguments>(arguments)...));
    }
}

// Returns how far a value may lie from the exact one. For a single node that is the tolerance in
// backplane/graph.h. The errors of different nodes are independent, so those of all the nodes that
// lead to a value add up in squares.
double tolerance(const Graph &graph, uint32_t value);

// Judges one output of a program, over all its steps.
class Judge {
public:
    Judge(const Graph &graph, uint32_t value);

    // `actual` holds the first rows of the output, and `exact` every value of the graph. Throws
    // Mismatch, as does finish.
    void compare(std::span<const float> actual, const std::vector<Matrix> &exact,
                 const std::string &step_name, std::span<const bp_sampling> sampling = {});

    // Judges the short rows, and returns the largest error so far as a share of the tolerance.
    double finish();

private:
    struct Squares {
        double error = 0;
        double exact = 0;
        void add(double actual, double expected);
    };

    Squares top_k_squares(std::span<const float> actual, std::span<const double> expected,
                          std::span<const double> input, const std::string &where) const;
    static Squares sample_squares(std::span<const float> actual, Row expected, Row logits,
                                  const bp_sampling &sampling, const std::string &where);
    void judge(const Squares &squares, const std::string &where);

    bp_node node_;
    bool reads_exact_input_;
    double tolerance_;
    Squares short_rows_;
    double worst_share_ = 0;
};

} // namespace backplane::check

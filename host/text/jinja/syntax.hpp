// A parsed template.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "value.hpp"

namespace backplane::jinja {

struct Expression {
    enum class Type {
        constant,    // value
        variable,    // name
        list,        // operands
        tuple,       // operands
        dict,        // operands: key, value, key, value...
        attribute,   // operands[0].name
        item,        // operands[0][operands[1]]
        slice,       // operands: object, start, stop, step
        call,        // operands: function, arguments; the last arguments have labels
        filter,      // name; operands: subject, arguments as in a call
        test,        // likewise
        arithmetic,  // operands[0] name operands[1]
        comparison,  // operands, with labels as the signs between them
        negation,    // not operands[0]
        conjunction, // operands[0] and operands[1]
        disjunction, // operands[0] or operands[1]
        choice,      // operands[0] if operands[1] else operands[2]
        captured,    // what the body of a `set` or `filter` block wrote
    };

    Type type = Type::constant;
    uint32_t line = 0;
    uint32_t depth = 0;
    std::string name;
    Value value;
    std::vector<Expression> operands;
    std::vector<std::string> labels;
};

struct Statement;
using Block = std::vector<Statement>;

struct Statement {
    enum class Type {
        print,     // expressions[0], after bodies[0] if it captures one
        assign,    // names = expressions[0], likewise
        assign_in, // names[0].names[1] = expressions[0], likewise
        branch,    // the first of bodies whose expression holds
        loop,      // for names in expressions[0] if expressions[1]: bodies[0], else bodies[1]
        leave,     // break
        skip,      // continue
        macro,     // names: its own, then the parameters, whose defaults are expressions; bodies[0]
    };

    Type type = Type::print;
    uint32_t line = 0;
    std::vector<std::string> names;
    std::vector<Expression> expressions;
    std::vector<Block> bodies;
};

} // namespace backplane::jinja

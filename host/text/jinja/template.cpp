#include "template.hpp"

#include <deque>
#include <memory>

#include "builtins.hpp"
#include "operators.hpp"
#include "printing.hpp"

namespace backplane::jinja {
namespace {

// The template has one, and so has each pass of a loop, call of a macro and captured block.
struct Scope {
    std::shared_ptr<Scope> parent;
    Variables variables;
};
using ScopePointer = std::shared_ptr<Scope>;

ScopePointer inside(const ScopePointer &parent) {
    return std::make_shared<Scope>(Scope{parent, {}});
}

Value look_up(const std::string &name, const Scope *scope) {
    for (; scope; scope = scope->parent.get()) {
        if (const auto found = scope->variables.find(name); found != scope->variables.end()) {
            return found->second;
        }
        spend();
    }
    return Value::undefined(name);
}

// Several names take the value apart.
void assign(const std::vector<std::string> &names, const Value &value, Scope &scope) {
    spend(names.size());
    if (names.size() == 1) {
        scope.variables[names[0]] = value;
        return;
    }
    const Value parts = value.sequence();
    if (parts.items().size() != names.size()) {
        throw Error("{} names cannot take {} values", names.size(), parts.items().size());
    }
    for (size_t index = 0; index < names.size(); ++index) {
        scope.variables[names[index]] = parts.items()[index];
    }
}

void describe_pass(const Values &items, size_t index, Variables &loop) {
    loop["index"] = index + 1;
    loop["index0"] = index;
    loop["revindex"] = items.size() - index;
    loop["revindex0"] = items.size() - index - 1;
    loop["first"] = index == 0;
    loop["last"] = index + 1 == items.size();
    loop["length"] = items.size();
    loop["previtem"] = index > 0 ? items[index - 1] : Value::undefined("previtem");
    loop["nextitem"] = index + 1 < items.size() ? items[index + 1] : Value::undefined("nextitem");
}

class Evaluator {
public:
    Text run(const Block &body, Variables variables) {
        try {
            variables.merge(global_functions());
            variables.emplace("namespace", Value::function([this](const Arguments &arguments) {
                                  return make_namespace(arguments);
                              }));
            return capture(body, std::make_shared<Scope>(Scope{nullptr, std::move(variables)}));
        } catch (const Error &error) {
            throw error.at(line_);
        }
    }

private:
    enum class Flow { onward, leave, skip };

    Value make_namespace(const Arguments &arguments) {
        Variables &attributes = namespaces_.emplace_back();
        for (const Value &dict : arguments.positional) {
            for (const auto &[key, value] : dict.entries()) {
                spend_on_bytes(key.text().size());
                attributes[std::string(key.text().bytes())] = value;
            }
        }
        for (const auto &[name, value] : arguments.named) {
            attributes[std::string(name)] = value;
        }
        return Value::space(attributes);
    }

    Text capture(const Block &block, const ScopePointer &scope) {
        Text text;
        execute(block, scope, text);
        return text;
    }

    Flow execute(const Block &block, const ScopePointer &scope, Text &out) {
        const Descent descent(depth_, max_evaluation_depth);
        for (const Statement &statement : block) {
            line_ = statement.line;
            if (const Flow flow = execute(statement, scope, out); flow != Flow::onward) {
                return flow;
            }
        }
        return Flow::onward;
    }

    Flow execute(const Statement &statement, const ScopePointer &scope, Text &out) {
        using Type = Statement::Type;
        spend();
        switch (statement.type) {
        case Type::print:
            print(result_of(statement, scope), out);
            break;
        case Type::assign:
            assign(statement.names, result_of(statement, scope), *scope);
            break;
        case Type::assign_in: {
            Value value = result_of(statement, scope);
            look_up(statement.names[0], scope.get()).attributes()[statement.names[1]] =
                std::move(value);
            break;
        }
        case Type::branch:
            for (size_t index = 0; index < statement.bodies.size(); ++index) {
                if (evaluate(statement.expressions[index], *scope).is_true()) {
                    return execute(statement.bodies[index], scope, out);
                }
            }
            break;
        case Type::loop:
            return run_loop(statement, scope, out);
        case Type::leave:
            return Flow::leave;
        case Type::skip:
            return Flow::skip;
        case Type::macro:
            // The scope holds the macro, which therefore must not hold the scope.
            scope->variables[statement.names[0]] = Value::function(
                [this, &statement, home = std::weak_ptr(scope)](const Arguments &arguments) {
                    return call_macro(statement, home.lock(), arguments);
                });
        }
        return Flow::onward;
    }

    Value result_of(const Statement &statement, const ScopePointer &scope) {
        if (!statement.bodies.empty()) {
            captured_ = capture(statement.bodies[0], inside(scope));
        }
        return evaluate(statement.expressions[0], *scope);
    }

    Value loop_items(const Statement &loop, const ScopePointer &scope) {
        Value all = evaluate(loop.expressions[0], *scope).sequence();
        if (loop.expressions.size() == 1) {
            return all;
        }
        Values chosen;
        Scope trial{scope, {}};
        for (const Value &element : all.items()) {
            assign(loop.names, element, trial);
            if (evaluate(loop.expressions[1], trial).is_true()) {
                chosen.push_back(element);
            }
        }
        return chosen;
    }

    Flow run_loop(const Statement &loop, const ScopePointer &scope, Text &out) {
        const Value sequence = loop_items(loop, scope);
        const Values &items = sequence.items();
        if (items.empty()) {
            return execute(loop.bodies[1], inside(scope), out);
        }
        Variables &progress = namespaces_.emplace_back();
        describe_pass(items, 0, progress);
        const Value loop_variable = Value::space(progress);
        for (size_t index = 0; index < items.size(); ++index) {
            const ScopePointer pass = inside(scope);
            describe_pass(items, index, progress);
            pass->variables["loop"] = loop_variable;
            assign(loop.names, items[index], *pass);
            if (execute(loop.bodies[0], pass, out) == Flow::leave) {
                break;
            }
        }
        return Flow::onward;
    }

    Value call_macro(const Statement &macro, const ScopePointer &home, const Arguments &arguments) {
        if (!home) {
            throw Error("the macro '{}' is called after the end of its block", macro.names[0]);
        }
        const std::vector<std::string_view> parameters(macro.names.begin() + 1, macro.names.end());
        const std::vector<const Value *> given = arguments.match(parameters);
        const ScopePointer scope = inside(home);
        for (size_t index = 0; index < given.size(); ++index) {
            Value value = given[index] ? *given[index] : evaluate(macro.expressions[index], *scope);
            scope->variables[macro.names[index + 1]] = std::move(value);
        }
        return capture(macro.bodies[0], scope);
    }

    // These are the operations that may leave an operand unevaluated.
    Value evaluate(const Expression &expression, const Scope &scope) {
        using Type = Expression::Type;
        const Descent descent(depth_, max_evaluation_depth);
        spend();
        const auto operand = [&](size_t index) {
            return evaluate(expression.operands[index], scope);
        };
        switch (expression.type) {
        case Type::conjunction:
        case Type::disjunction: {
            const Value first = operand(0);
            return first.is_true() == (expression.type == Type::disjunction) ? first : operand(1);
        }
        case Type::choice:
            return operand(operand(1).is_true() ? 0 : 2);
        case Type::comparison:
            return holds(expression, scope);
        default:
            Values operands;
            for (size_t index = 0; index < expression.operands.size(); ++index) {
                operands.push_back(operand(index));
            }
            line_ = expression.line;
            return combine(expression, std::move(operands), scope);
        }
    }

    bool holds(const Expression &chain, const Scope &scope) {
        Value left = evaluate(chain.operands[0], scope);
        for (size_t index = 0; index < chain.labels.size(); ++index) {
            Value right = evaluate(chain.operands[index + 1], scope);
            const std::string &sign = chain.labels[index];
            line_ = chain.line;
            if (sign == "not in" ? compare("in", left, right) : !compare(sign, left, right)) {
                return false;
            }
            left = std::move(right);
        }
        return true;
    }

    static Arguments arguments_of(const Expression &call, const Values &operands) {
        Arguments arguments;
        const size_t first_named = operands.size() - call.labels.size();
        for (size_t index = 1; index < operands.size(); ++index) {
            if (index < first_named) {
                arguments.positional.push_back(operands[index]);
            } else {
                arguments.named.emplace_back(call.labels[index - first_named], operands[index]);
            }
        }
        return arguments;
    }

    Value combine(const Expression &expression, Values operands, const Scope &scope) const {
        using Type = Expression::Type;
        switch (expression.type) {
        case Type::variable:
            return look_up(expression.name, &scope);
        case Type::list:
            return operands;
        case Type::tuple:
            return {std::move(operands), Value::Form::tuple};
        case Type::dict: {
            Entries entries;
            for (size_t index = 0; index < operands.size(); index += 2) {
                entries.emplace_back(operands[index], operands[index + 1]);
            }
            return entries;
        }
        case Type::attribute:
            return attribute(operands[0], expression.name);
        case Type::item:
            return item(operands[0], operands[1]);
        case Type::slice:
            return slice(operands[0], operands[1], operands[2], operands[3]);
        case Type::call:
            return operands[0](arguments_of(expression, operands));
        case Type::filter:
            return apply_filter(expression.name, operands[0], arguments_of(expression, operands));
        case Type::test:
            return passes_test(expression.name, operands[0], arguments_of(expression, operands));
        case Type::arithmetic:
            return calculate(expression.name, operands[0], operands[1]);
        case Type::negation:
            return !operands[0].is_true();
        case Type::captured:
            return captured_;
        default:
            return expression.value;
        }
    }

    std::deque<Variables> namespaces_; // the variable `loop` is one too
    Value captured_;
    uint32_t depth_ = 0;
    uint32_t line_ = 1;
};

} // namespace

Text Template::render(Variables variables, uint64_t steps) const {
    const Budget budget(steps);
    return Evaluator().run(body_, std::move(variables));
}

} // namespace backplane::jinja

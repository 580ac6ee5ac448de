#pragma once

#include <exception>
#include <stdexcept>
#include <string>
#include <utility>

namespace backplane::server {

// A request that is answered with an error.
class ApiError : public std::runtime_error {
public:
    ApiError(int status, const std::string &message, std::string parameter = {},
             std::string code = {})
        : std::runtime_error(message), status_(status), parameter_(std::move(parameter)),
          code_(std::move(code)) {}

    // An exception of any other type is the server's fault.
    static ApiError from(const std::exception_ptr &exception) {
        try {
            std::rethrow_exception(exception);
        } catch (const ApiError &error) {
            return error;
        } catch (const std::exception &error) {
            return {500, error.what()};
        }
    }

    int status() const { return status_; }
    const std::string &parameter() const { return parameter_; }
    const std::string &code() const { return code_; }

private:
    int status_;
    std::string parameter_;
    std::string code_;
};

} // namespace backplane::server

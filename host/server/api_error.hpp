#pragma once

#include <exception>
#include <stdexcept>
#include <string>
#include <utility>

#include "model_pool.hpp"

namespace backplane::server {

// A request that is answered with an error.
class ApiError : public std::runtime_error {
public:
    ApiError(int status, const std::string &message, std::string parameter = {},
             std::string code = {})
        : std::runtime_error(message), status_(status), parameter_(std::move(parameter)),
          code_(std::move(code)) {}

    // Gives each exception its status. One of an unknown type is the server's fault.
    static ApiError from(const std::exception_ptr &exception) {
        try {
            std::rethrow_exception(exception);
        } catch (const ApiError &error) {
            return error;
        } catch (const NoSuchModel &error) {
            return {404, error.what(), "model", "model_not_found"};
        } catch (const QueueFull &error) {
            return {429, error.what(), "", "queue_full"};
        } catch (const QueueClosed &error) {
            if (!error.device_failure) {
                return {503, "the server is stopping", "", "stopping"};
            }
            return {503, std::string(error.what()) + "; restart the server", "", "device_failed"};
        } catch (const std::invalid_argument &error) {
            return {400, error.what()};
        } catch (const std::bad_alloc &) {
            return {503, "the server has no memory for this request; ask for less, or try later",
                    "", "out_of_memory"};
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

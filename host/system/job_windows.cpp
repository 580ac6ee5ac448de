#include "job_windows.hpp"

#include "child_process.hpp"

namespace backplane {
namespace {

using win32::require;

win32::Handle make_job() {
    win32::Handle job(CreateJobObjectW(nullptr, nullptr));
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits{};
    limits.BasicLimitInformation.LimitFlags =
        JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION;
    require(job && SetInformationJobObject(job.get(), JobObjectExtendedLimitInformation, &limits,
                                           sizeof limits));
    return job;
}

// Returns an empty handle for a standard stream that is closed.
win32::Handle inheritable_copy(HANDLE handle) {
    HANDLE copy = nullptr;
    if (handle != INVALID_HANDLE_VALUE) {
        DuplicateHandle(GetCurrentProcess(), handle, GetCurrentProcess(), &copy, 0, TRUE,
                        DUPLICATE_SAME_ACCESS);
    }
    return win32::Handle(copy);
}

} // namespace

Job::Job(const std::filesystem::path &program, const std::vector<std::string> &words,
         StandardHandles handles, DWORD flags)
    : job(make_job()) {
    constexpr DWORD attribute_count = 2;
    SIZE_T size = 0;
    InitializeProcThreadAttributeList(nullptr, attribute_count, 0, &size);
    std::vector<std::byte> room(size);
    auto *list = reinterpret_cast<LPPROC_THREAD_ATTRIBUTE_LIST>(room.data());
    require(InitializeProcThreadAttributeList(list, attribute_count, 0, &size));
    const std::unique_ptr<_PROC_THREAD_ATTRIBUTE_LIST, decltype(&DeleteProcThreadAttributeList)>
        cleanup(list, DeleteProcThreadAttributeList);

    const win32::Handle input = inheritable_copy(handles.input);
    const win32::Handle output = inheritable_copy(handles.output);
    const win32::Handle error = inheritable_copy(handles.error);
    std::vector<HANDLE> inherited = {input.get(), output.get(), error.get()};
    std::erase(inherited, nullptr);
    require(inherited.empty() ||
            UpdateProcThreadAttribute(list, 0, PROC_THREAD_ATTRIBUTE_HANDLE_LIST, inherited.data(),
                                      inherited.size() * sizeof(HANDLE), nullptr, nullptr));
    HANDLE own_job = job.get();
    require(UpdateProcThreadAttribute(list, 0, PROC_THREAD_ATTRIBUTE_JOB_LIST, &own_job,
                                      sizeof own_job, nullptr, nullptr));

    std::wstring command;
    for (const std::string &word : words) {
        command += (command.empty() ? L"" : L" ") + win32::to_utf16(shell_word(word));
    }
    STARTUPINFOEXW startup{.StartupInfo = {.cb = sizeof startup,
                                           .dwFlags = STARTF_USESTDHANDLES,
                                           .hStdInput = input.get(),
                                           .hStdOutput = output.get(),
                                           .hStdError = error.get()},
                           .lpAttributeList = list};
    PROCESS_INFORMATION started{};
    require(CreateProcessW(program.c_str(), command.data(), nullptr, nullptr, !inherited.empty(),
                           EXTENDED_STARTUPINFO_PRESENT | flags, nullptr, nullptr,
                           &startup.StartupInfo, &started));
    CloseHandle(started.hThread);
    process.reset(started.hProcess);
}

} // namespace backplane

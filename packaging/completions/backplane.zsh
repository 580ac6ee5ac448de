#compdef backplane
# Completion of backplane for zsh. Commands and options come from the program's own --help.

local program=$words[1] command=$words[2] previous=$words[CURRENT-1]
local -a choices
[[ $command == -* && $command != --list-devices ]] && command=run

if ((CURRENT == 2)); then
    choices=(${(f)"$($program --help 2>/dev/null | sed -nE 's/^  ([^ ]+) +/\1:/p')"})
    _describe command choices
elif [[ $PREFIX == -* ]]; then
    choices=(${(f)"$($program $command --help 2>/dev/null | awk -F '  +' '/^  -/ {
        count = split($2, names, ", ")
        for (i = 1; i <= count; i++) { sub(/[ [].*/, "", names[i]); print names[i] ":" $3 }
    }')"})
    _describe option choices
elif [[ $previous == config ]]; then
    compadd show get set unset
elif [[ $previous == --set || ($command == config && $previous == (get|set|unset)) ]]; then
    compadd -- ${(f)"$($program config show 2>/dev/null | awk '$2 == "=" { print $1 }')"}
else
    _files
fi

# Completion of backplane for bash. Commands and options come from the program's own --help.
# shellcheck shell=bash

_backplane() {
    local program=$1 current=$2 previous=$3 command=${COMP_WORDS[1]} words
    [[ $command == -* && $command != --list-devices ]] && command=run

    if ((COMP_CWORD == 1)); then
        words=$("$program" --help 2>/dev/null | awk '/^  / { print $1 }')
    elif [[ $current == -* ]]; then
        words=$("$program" "$command" --help 2>/dev/null |
            awk '/^  -/ { for (i = 1; $i ~ /^-/; i++) { sub(/[,[].*/, "", $i); print $i } }')
    elif [[ $previous == config ]]; then
        words="show get set unset"
    elif [[ $previous == --set || $command == config && $previous =~ ^(get|set|unset)$ ]]; then
        words=$("$program" config show 2>/dev/null | awk '$2 == "=" { print $1 }')
    else
        return
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$current")
}

complete -o default -F _backplane backplane

# Completion of backplane for fish. Commands and options come from the program's own --help.

function __backplane_choices
    set -l words (commandline -opc)
    if test (count $words) -eq 1
        backplane --help | string replace -rf '^  (\S+) +' '$1\t'
        return
    end
    set -l command $words[2]
    if string match -qr -- '^-(?!-list-devices$)' $command
        set command run
    end

    if string match -q -- '-*' (commandline -ct)
        backplane $command --help | awk -F '  +' '/^  -/ {
            count = split($2, names, ", ")
            for (i = 1; i <= count; i++) { sub(/[ [].*/, "", names[i]); print names[i] "\t" $3 }
        }'
    else if test $words[-1] = config
        string split ' ' 'show get set unset'
    else if string match -qr -- '(--set|config (get|set|unset))$' "$words"
        backplane config show | string replace -rf ' = .*' ''
    else
        __fish_complete_path (commandline -ct)
    end
end

complete -c backplane -f -a '(__backplane_choices 2>/dev/null)'

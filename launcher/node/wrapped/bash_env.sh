# Every bash under `launch wrap` reads this file as it starts, because BASH_ENV names it. Scripts often set PYTHONPATH
# outright, which would hide wrap's sitecustomize.py. So a trap puts its folder back in front before each command.
# variables.py has the rules for that folder.

{
_launch_wrap_site=${BASH_SOURCE%/*}/site

_launch_wrap_take_the_programs_place() {
    local word=$BASH_COMMAND quotes= opened closed
    # Skip the assignments. A space does not end one while a quote or a bracket is open.
    while [[ $word == *' '* ]]; do
        opened=${quotes//[!(]} closed=${quotes//[!)]}
        [[ ${word%% *} == *=* ]] || (( ${#opened} > ${#closed} || (${#quotes} - ${#opened} - ${#closed}) % 2 )) || break
        opened=${word%% *}
        quotes+=${opened//[!\"\'()]}
        word=${word#* }
    done
    word=${word%% *}
    # Only a word of plain letters and variables is expanded here, since nothing may run twice.
    [[ $word != *[!A-Za-z0-9_./~\$\"{}+-]* && $word != env ]] || return
    word=$(set +u; eval "word=$word" && printf %s "$word")
    [[ $word != *[!A-Za-z0-9_./+-]* && $(type -t "$word") == file ]] || return
    _launch_wrap_program=$word _launch_wrap_shell=$BASHPID
    # In a pipeline or in the background, the program has to keep the subshell's pid, which is the script's $!.
    local path='PYTHONPATH=$_launch_wrap_site${PYTHONPATH:+:$PYTHONPATH}'
    local is_the_same_shell='{ [[ $BASHPID == "$_launch_wrap_shell" ]]; } 2>/dev/null'
    eval "function $word { if $is_the_same_shell; then $path command $word \"\$@\"; else $path exec $word \"\$@\"; fi; }"
}

_launch_wrap_before_a_command() {
    [[ ${FUNCNAME[1]-} != "${_launch_wrap_program:-.}" ]] || return 0
    local own=":${PYTHONPATH-}:" lent="${LAUNCH_WRAP_FOLDER-}/lent"
    while [[ $own == *":$_launch_wrap_site:"* ]]; do own=${own/":$_launch_wrap_site:"/:}; done
    own=${own//":$_launch_wrap_site/.:"/::}
    own=${own#:}
    own=${own%:}
    local ours=${own:+$_launch_wrap_site:$own}
    ours=${ours:-$_launch_wrap_site/.}
    if [[ ${PATH-} == *"$lent:"* ]]; then export PATH="${PATH//"$lent:"}" || :; fi
    if [[ -n ${_launch_wrap_program-} ]]; then unset -f "$_launch_wrap_program"; _launch_wrap_program=; fi
    case $BASH_COMMAND in
        # With -T, functions would inherit the script's own RETURN trap too.
        trap*RETURN*) set +T ;;
        # A command that only reads or sets the variable gets the value that it would have without wrap.
        export\ *PYTHONPATH* | declare\ *PYTHONPATH* | echo\ *PYTHONPATH* | printf\ *PYTHONPATH* | \[*PYTHONPATH*)
            ours=$own ;;
        # One that sets it for a program, as in `PYTHONPATH=. python ...`, does so after this trap. So a function takes
        # that program's place for once. Failing that, as behind env, the command is lent stand-ins on PATH.
        *PYTHONPATH=*\ *) _launch_wrap_take_the_programs_place || export PATH="$lent:${PATH-}" || : ;;
        PYTHONPATH=*) ours=$own ;;
    esac
    if [[ -n ${LAUNCH_WRAP-} && ${PYTHONPATH-} != "$ours" ]]; then export PYTHONPATH="$ours" || :; fi
}
} 2>/dev/null

# bash expands the value of BASH_ENV as if it stood between double quotes.
{ eval "_launch_wrap_own=\"${LAUNCH_WRAP_BASH_ENV-}\""; } 2>/dev/null
if { [[ -r $_launch_wrap_own ]]; } 2>/dev/null; then . "$_launch_wrap_own"; fi

# -T extends the trap to functions and subshells. Its argument keeps $_ as it was, and the redirection hides it from -x.
{ set -T; trap '{ _launch_wrap_before_a_command "$_"; } 2>/dev/null' DEBUG; } 2>/dev/null

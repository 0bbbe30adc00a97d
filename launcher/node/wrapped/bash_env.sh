# Every bash under `launch wrap` reads this file as it starts, because BASH_ENV names it. Scripts often set PYTHONPATH
# outright, which would hide wrap's sitecustomize.py. So a trap puts its folder back in front before each command.
# variables.py has the rules for that folder.

{
_launch_wrap_site=${BASH_SOURCE%/*}/site

_launch_wrap_before_a_command() {
    local own=":${PYTHONPATH-}:" lent="${LAUNCH_WRAP_FOLDER-}/lent"
    while [[ $own == *":$_launch_wrap_site:"* ]]; do own=${own/":$_launch_wrap_site:"/:}; done
    own=${own//":$_launch_wrap_site/.:"/::}
    own=${own#:}
    own=${own%:}
    local ours=${own:+$_launch_wrap_site:$own}
    ours=${ours:-$_launch_wrap_site/.}
    if [[ ${PATH-} == *"$lent:"* ]]; then export PATH="${PATH//"$lent:"}" || :; fi
    case $BASH_COMMAND in
        # With -T, functions would inherit the script's own RETURN trap too.
        trap*RETURN*) set +T ;;
        # A command that only reads or sets the variable gets the value that it would have without wrap.
        export\ *PYTHONPATH* | declare\ *PYTHONPATH* | echo\ *PYTHONPATH* | printf\ *PYTHONPATH* | \[*PYTHONPATH*)
            ours=$own ;;
        # One that sets it for a program, as in `PYTHONPATH=. python ...`, is lent stand-ins that put the folder back.
        *PYTHONPATH=*\ *) export PATH="$lent:${PATH-}" || : ;;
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

#!/usr/bin/env bash
# Installs StarCraft II 4.10 for Linux with the maps of SMAC and SMACv2. Run it again to resume or to add the maps.
set -euo pipefail

usage="usage: $0 [--accept-licence] [DIRECTORY]    (default: \$SC2PATH, or ~/StarCraftII)"
game_url=${SC2_GAME_URL:-https://blzdistsc2-a.akamaihd.net/Linux/SC2.4.10.zip}
# SMACv2's repository holds SMAC's 23 maps, byte for byte, beside its own.
maps_url=${SC2_MAPS_URL:-https://github.com/oxwhirl/smacv2/archive/577ab5a2cff2391f8df582da5731ea9cd6adf3c6.zip}
licence_url=https://blzdistsc2-a.akamaihd.net/AI_AND_MACHINE_LEARNING_LICENSE.html
password=iagreetotheeula # Blizzard publishes it, and using it means accepting the licence.

fail() {
    echo "error: $*" >&2
    exit 1
}

ask_consent() {
    echo "StarCraft II is under Blizzard's AI and Machine Learning License: $licence_url"
    local answer
    read -r -p "Do you accept it? [y/N] " answer || true
    [[ ${answer,,} =~ ^[[:space:]]*y(es)?[[:space:]]*$ ]] ||
        fail "the licence was not accepted, so nothing was installed. A script can pass --accept-licence."
}

download() {
    local url=$1 archive=$2 status=0
    [[ ! -f $archive ]] || return 0
    curl --fail --location --progress-bar --speed-limit 1 --speed-time 60 --continue-at - \
        --output "$archive.part" "$url" || status=$?
    case $status in
    0) mv "$archive.part" "$archive" ;;
    33) rm "$archive.part" && download "$@" ;; # the server cannot resume
    *) fail "the download of $url stopped. Run this again to resume it." ;;
    esac
}

# fetch URL NAME [UNZIP_ARGUMENT...]: leaves the archive's files in $work/NAME.
fetch() {
    local archive=$work/$2.zip status=0
    download "$1" "$archive"
    unzip -q -o -P "$password" "$archive" "${@:3}" -d "$work/$2" </dev/null || status=$?
    ((status != 50)) || fail "the disk is full. Make room and run this again; the download is kept."
    if ((status != 0)); then
        rm "$archive"
        fail "the archive from $1 is damaged, and was removed. Run this again."
    fi
}

accepted=false
directory=
for argument; do
    case $argument in
    --accept-licence | --accept-license) accepted=true ;;
    -h | --help) echo "$usage" && exit ;;
    -*) fail "unknown option $argument. $usage" ;;
    *) if [[ -z $directory ]]; then directory=$argument; else fail "name one directory only. $usage"; fi ;;
    esac
done
[[ $(uname) == Linux ]] || fail "this installs the Linux game. Elsewhere, see docs/starcraft.md."
for tool in curl unzip flock; do
    command -v "$tool" >/dev/null || fail "$tool is missing. On Debian or Ubuntu: apt-get install curl unzip util-linux"
done
directory=${directory:-${SC2PATH:-~/StarCraftII}}
directory=$(realpath -m -- "${directory/#\~\//$HOME/}")
work=$directory/.download
maps=$directory/Maps/SMAC_Maps

# A game of any version is kept, since runs have named it as their backend.
has_game() {
    local programs=("$directory"/Versions/Base*/SC2_x64)
    [[ -f ${programs[0]} && ! -d $work/game ]]
}
has_maps() { [[ -f $maps/3m.SC2Map && -f $maps/32x32_flat.SC2Map && ! -d $work/maps ]]; }

has_game || $accepted || ask_consent
if ! has_game || ! has_maps; then
    mkdir -p "$work"
    exec 9>"$work/lock"
    flock --nonblock 9 || fail "another installation into $directory is under way."
    if ! has_game; then
        # The archive's top directory is a link to ours, which may have any name and hold the user's files.
        mkdir -p "$work/game"
        ln -sfn ../.. "$work/game/StarCraftII"
        fetch "$game_url" game
        chmod +x "$directory"/Versions/Base*/SC2_x64
        rm -r "$work/game.zip" "$work/game"
    fi
    if ! has_maps; then
        fetch "$maps_url" maps '*/SMAC_Maps/*.SC2Map'
        mkdir -p "$maps"
        find "$work/maps" -name '*.SC2Map' -print0 | while IFS= read -r -d '' map; do
            [[ -e $maps/${map##*/} ]] || mv "$map" "$maps" # a map that is there may have been edited
        done
    fi
    exec 9>&-
    rm -r "$work"
fi

echo "StarCraft II and the maps are in $directory."
[[ $directory == "$(realpath -m -- "${SC2PATH:-$HOME/StarCraftII}")" ]] || printf 'Use it with: export SC2PATH=%q\n' "$directory"

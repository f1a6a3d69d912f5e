# Sourced by the other scripts. `install EXTRA...` makes .venv on first use, and installs this
# checkout with those extras and the build of MLX that suits the machine.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# MLX has no build for an x86-64 Python on a Mac, which Rosetta runs without complaint.
suits() {
  "$1" -c 'import platform, sys
emulated = platform.system() == "Darwin" and platform.machine() != "arm64"
sys.exit(sys.version_info < (3, 11) or emulated)' 2>/dev/null
}

refuse() {
  echo "mlx-autotune needs $1" >&2
  exit 1
}

check_mac() {
  [ "$(uname)" = Darwin ] || return 0
  [ "$(PATH=$PATH:/usr/sbin sysctl -n hw.optional.arm64 2>/dev/null)" = 1 ] ||
    refuse "a Mac with Apple silicon"
  [ "$(sw_vers -productVersion | cut -d . -f 1)" -ge 14 ] || refuse "macOS 14 or later"
}

find_python() {
  local name
  for name in "${PYTHON:-}" python3 python3.14 python3.13 python3.12 python3.11 python; do
    if suits "$name"; then
      echo "$name"
      return
    fi
  done
  [ "$(uname)" = Darwin ] || refuse "Python 3.11 or later; install it, or name it in PYTHON"
  refuse "an arm64 Python 3.11 or later, run outside Rosetta; install one, or name it in PYTHON"
}

# MLX's Linux builds overwrite one another, so exactly one is chosen. macOS needs none.
mlx_extra() {
  [ "$(uname)" = Linux ] || return 0
  case $(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | head -n 1) in
    5[89][0-9].* | [6-9][0-9][0-9].*) echo cuda13 ;;
    5[5-7][0-9].*) echo cuda12 ;;
    *) echo cpu ;;
  esac
}

install() {
  local build extras stamp python
  build=$(cat "$venv/mlx-build" 2>/dev/null || mlx_extra)
  extras=$(echo $build "$@" | tr ' ' ,)
  stamp=$venv/installed-$({ echo "$root $extras" && cat "$root/pyproject.toml"; } | cksum | tr -d ' ')
  [ -e "$stamp" ] && return
  check_mac
  if [ ! -x "$venv/bin/pip" ] || ! suits "$venv/bin/python"; then
    python=$(find_python)
    "$python" -m venv --clear "$venv"
  fi
  echo "Installing mlx-autotune${extras:+[$extras]} into $venv" >&2
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
    --editable "$root${extras:+[$extras]}" >&2
  echo "$build" >"$venv/mlx-build"
  touch "$stamp"
}

# Installs all that the tests need, and enters the checkout with its tools on the path.
develop() {
  install dev lm service cluster postgres
  cd "$root"
  export PATH=$venv/bin:$PATH
  # Tests start hundreds of Pythons, and each would compile the package again.
  unset PYTHONDONTWRITEBYTECODE
}

# Sourced by the other scripts. `install EXTRA...` makes .venv on first use, and installs this
# checkout with those extras and the build of MLX that suits the machine.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

find_python() {
  local name
  for name in ${PYTHON:-} python3 python3.14 python3.13 python3.12 python3.11 python; do
    if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$name"
      return
    fi
  done
  echo "mlx-autotune needs Python 3.11 or later; install it, or name it in PYTHON" >&2
  return 1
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
  if [ ! -x "$venv/bin/pip" ]; then
    python=$(find_python)
    "$python" -m venv "$venv"
  fi
  echo "Installing mlx-autotune${extras:+[$extras]} into $venv" >&2
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
    --editable "$root${extras:+[$extras]}" >&2
  echo "$build" >"$venv/mlx-build"
  touch "$stamp"
}

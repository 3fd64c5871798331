#!/bin/sh
# Prints the folder of Python.h for a virtual environment. Debian and Ubuntu keep the headers in a package that
# few machines have; unpacking it into the environment needs no root.
set -eu
cd "$1"
folder=$(bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
if [ ! -f "$folder/Python.h" ]; then
  name=${folder##*/}
  folder=$PWD/headers/usr/include/$name
  if [ ! -f "$folder/Python.h" ]; then
    apt-get download "lib$name-dev" >&2 || {
      echo "Python's headers are missing; install them (python3-dev or python3-devel)." >&2
      exit 1
    }
    dpkg-deb --extract "lib$name-dev"_*.deb headers
    cp headers/usr/include/*/"$name"/pyconfig.h "$folder"  # in place of one that looks in /usr/include
  fi
fi
echo "$folder"

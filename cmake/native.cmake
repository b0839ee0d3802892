# Sets `why_not_native` if the kernels are not to be built. Only the lack of any compiler is such a
# reason: one that is named or found, and then fails, is an error.
function(jzch_has_compiler result)
  # scikit-build-core puts Python's own compiler in CXX, whether or not this machine has it.
  execute_process(COMMAND "${Python_EXECUTABLE}" -c
                          "import sysconfig; print(sysconfig.get_config_var('CXX'))"
                  OUTPUT_VARIABLE pythons OUTPUT_STRIP_TRAILING_WHITESPACE)
  get_filename_component(program "$ENV{CXX}" PROGRAM PROGRAM_ARGS arguments)
  set(named "$ENV{CXX}")
  string(REGEX REPLACE " +-.*" "" without_flags "${pythons}")
  if(named STREQUAL pythons OR named STREQUAL without_flags)
    set(named "")
    if(NOT EXISTS "${program}")
      unset(ENV{CXX})
    endif()
  endif()

  find_program(found NAMES ${program} c++ g++ clang++ icpx NO_CMAKE_SYSTEM_PATH NO_CACHE)
  if(CMAKE_HOST_APPLE AND found MATCHES "^/usr/bin/")
    # Without the command line tools, those are stubs that offer to install them.
    execute_process(COMMAND xcode-select -p RESULT_VARIABLE missing OUTPUT_QUIET ERROR_QUIET)
    if(missing)
      set(found "")
    endif()
  endif()

  if(found OR NOT named STREQUAL "" OR CMAKE_CXX_COMPILER OR CMAKE_TOOLCHAIN_FILE)
    set(${result} TRUE PARENT_SCOPE)
  else()
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# jzch/ffi/_library.py reads these words.
set(why_not_native "")
string(TOUPPER "${JZCH_NATIVE}" native)
if(native MATCHES "^(AUTO)?$")
  jzch_has_compiler(has_compiler)
  if(NOT has_compiler)
    set(why_not_native "no compiler")
  endif()
elseif(native MATCHES "^(OFF|0|NO|FALSE)$")
  set(why_not_native "turned off")
elseif(NOT native MATCHES "^(ON|1|YES|TRUE)$")
  message(FATAL_ERROR "JZCH_NATIVE must be AUTO, ON or OFF, but is '${JZCH_NATIVE}'.")
endif()

# ingot_embed(target folder namespace function): gives the target
#   const std::map<std::string, std::string>& namespace::function()
# which holds the text of every file under the folder, by its path there.
function(ingot_embed target folder namespace function)
  set(root ${PROJECT_SOURCE_DIR}/${folder})
  set(output ${PROJECT_BINARY_DIR}/generated/${function}.cpp)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS ${root}/*.cuh ${root}/*.h ${root}/*.txt)
  add_custom_command(OUTPUT ${output} DEPENDS ${files} ${CMAKE_CURRENT_FUNCTION_LIST_FILE} VERBATIM
    COMMAND ${CMAKE_COMMAND} -D "files=${files}" -D root=${root} -D output=${output} -D namespace=${namespace}
            -D function=${function} -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE})
  target_sources(${target} PRIVATE ${output})
endfunction()

if(CMAKE_SCRIPT_MODE_FILE)
  set(entries "")
  foreach(path IN LISTS files)
    file(RELATIVE_PATH name ${root} ${path})
    file(READ ${path} text)
    string(APPEND entries "{\"${name}\", R\"embedded(${text})embedded\"},\n")
  endforeach()
  file(WRITE ${output} "#include <map>\n#include <string>\nnamespace ${namespace} {\n"
    "const std::map<std::string, std::string>& ${function}() {\n"
    "static const std::map<std::string, std::string> files{\n${entries}};\nreturn files;\n}\n}\n")
endif()

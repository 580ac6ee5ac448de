// For the shaders that use matrix units. Their subgroups have 32 invocations.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

#define MATRIX(element, use) coopmat<element, gl_ScopeSubgroup, 16, 16, use>

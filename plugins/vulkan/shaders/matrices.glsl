// For the shaders that use matrix units. Their subgroups have 32 invocations.
//
// Compilers as old as Debian 12's know only NVIDIA's spelling of cooperative matrices. The shaders are
// compiled in that spelling, and portable_matrices.cpp turns the result into VK_KHR_cooperative_matrix,
// so they must use matrices only in the ways below, and in assignments and constructors.
#extension GL_NV_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

// Every matrix is 16 by 16. The sizes written here only tell the three uses apart, for which this
// spelling has no word.
#define LEFT_MATRIX fcoopmatNV<16, gl_ScopeSubgroup, 16, 8>
#define RIGHT_MATRIX fcoopmatNV<16, gl_ScopeSubgroup, 8, 16>
#define SUM_MATRIX fcoopmatNV<32, gl_ScopeSubgroup, 16, 16>

// The start and the pitch count elements of the array.
const bool kRowMajor = false;
const bool kColumnMajor = true;
#define LOAD_MATRIX(matrix, array, start, pitch, order) coopMatLoadNV(matrix, array, start, pitch, order)
#define STORE_MATRIX(matrix, array, start, pitch, order) coopMatStoreNV(matrix, array, start, pitch, order)

#define MULTIPLY_ADD(left, right, sums) coopMatMulAddNV(left, right, sums)

// This spelling cannot multiply element by element, so a division stands for that.
#define MULTIPLY_ELEMENTS(sums, factors) ((sums) / (factors))

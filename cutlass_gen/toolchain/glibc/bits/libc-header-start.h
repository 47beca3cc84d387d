/* Hides C23's new mathematical functions. Otherwise glibc's sinpi (from 2.41) and rsqrt (from 2.42) contradict the
   declarations of CUDA before 12.9 and 13.2, and no CUDA source compiles. */
#include_next <bits/libc-header-start.h>
#undef __GLIBC_USE_IEC_60559_FUNCS_EXT_C23
#define __GLIBC_USE_IEC_60559_FUNCS_EXT_C23 0

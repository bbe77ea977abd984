//! Matmuls, through cuBLAS.

use std::ptr::{from_ref, null_mut};

use trainer_core::Result;
use trainer_graph::Precision;

use crate::api::cublas::*;
use crate::api::{call, int};
use crate::cost::Cost;
use crate::driver::{Memory, Stream};
use crate::slice::{Bases, Slice};

/// What NVIDIA advises for Hopper. With a workspace of its own on one stream, cuBLAS repeats its
/// results, and allocates nothing while a graph is captured.
pub(crate) const WORKSPACE: usize = 32 << 20;

pub(crate) struct Blas {
    handle: cublasHandle_t,
    workspace: Memory,
}

impl Blas {
    pub fn new(stream: &Stream) -> Result<Self> {
        let (workspace, mut handle) = (Memory::new(WORKSPACE)?, null_mut());
        // SAFETY: the handle is made first, and is destroyed before the stream and the workspace.
        unsafe {
            call!(cublasCreate_v2(&mut handle))?;
            let blas = Self { handle, workspace };
            // In this order, since setting the stream resets the workspace.
            call!(cublasSetStream_v2(handle, stream.0.cast()))?;
            call!(cublasSetWorkspace_v2(handle, blas.workspace.address as *mut _, WORKSPACE))?;
            Ok(blas)
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { cublasDestroy_v2(self.handle) };
    }
}

/// A batch of row-major matrices. Steps are in elements.
#[derive(Clone, Copy)]
pub(crate) struct Matrices {
    pub at: Slice,
    pub is_transposed: bool,
    pub row_step: usize,
    pub batch_step: usize,
}

impl Matrices {
    pub fn dense(at: Slice, rows: usize, columns: usize, is_transposed: bool) -> Self {
        Self {
            at,
            is_transposed,
            row_step: if is_transposed { rows } else { columns },
            batch_step: rows * columns,
        }
    }
}

pub(crate) struct Gemm {
    /// The batch, rows, depth and columns.
    pub sizes: [usize; 4],
    /// The two operands, in the precision's type, and the float32 result.
    pub matrices: [Matrices; 3],
    pub precision: Precision,
}

impl Gemm {
    pub fn cost(&self) -> Cost {
        let [left, right, result] = self.matrices.map(|matrices| matrices.at.bytes);
        let kind = format!("cuBLAS matmul, {}", self.precision);
        Cost {
            flops: 2 * self.sizes.iter().product::<usize>(),
            ..Cost::new(&kind, left + right, result)
        }
    }

    pub fn enqueue(&self, blas: &Blas, bases: &Bases) -> Result<()> {
        use cublasComputeType_t::*;
        use cublasOperation_t::*;
        use cudaDataType::*;
        let ([batch, rows, depth, columns], [left, right, result]) = (self.sizes, self.matrices);
        let (factors, arithmetic) = match self.precision {
            Precision::F32 => (CUDA_R_32F, CUBLAS_COMPUTE_32F),
            Precision::Tf32 => (CUDA_R_32F, CUBLAS_COMPUTE_32F_FAST_TF32),
            Precision::Bf16 => (CUDA_R_16BF, CUBLAS_COMPUTE_32F),
        };
        let turn =
            |matrices: Matrices| if matrices.is_transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
        // cuBLAS is column-major, so it is asked for the transposed matmul: right times left.
        // SAFETY: the host's two scalars are read at once, and all else is on the device.
        unsafe {
            call!(cublasGemmStridedBatchedEx(
                blas.handle,
                turn(right),
                turn(left),
                int(columns)?,
                int(rows)?,
                int(depth)?,
                from_ref(&1f32).cast(),
                right.at.pointer(bases),
                factors,
                int(right.row_step)?,
                right.batch_step as i64,
                left.at.pointer(bases),
                factors,
                int(left.row_step)?,
                left.batch_step as i64,
                from_ref(&0f32).cast(),
                result.at.pointer(bases),
                CUDA_R_32F,
                int(result.row_step)?,
                result.batch_step as i64,
                int(batch)?,
                arithmetic,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            ))
        }
    }
}

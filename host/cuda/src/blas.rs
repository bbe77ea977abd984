//! Matmuls with their epilogues, through cuBLASLt. An algorithm is chosen by its heuristics, never by
//! timing, so every rank and every run chooses alike.

use std::cell::RefCell;
use std::collections::HashMap;
use std::mem::zeroed;
use std::ptr::{from_ref, null_mut};

use trainer_base::Limits;
use trainer_base::watch::loading;
use trainer_core::Result;
use trainer_graph::Precision;

use crate::api::cublas::*;
use crate::api::{Outcome, call, int};
use crate::cost::Cost;
use crate::driver::{Memory, Stream};
use crate::slice::{Bases, Slice, Typed};

/// What NVIDIA advises for Hopper.
pub(crate) const WORKSPACE: usize = 32 << 20;

/// A batch of row-major matrices. Steps are in elements.
#[derive(Clone, Copy)]
pub(crate) struct Matrices {
    pub values: Typed,
    pub is_transposed: bool,
    pub row_step: usize,
    pub batch_step: usize,
}

impl Matrices {
    pub fn dense(values: Typed, rows: usize, columns: usize, is_transposed: bool) -> Self {
        Self {
            values,
            is_transposed,
            row_step: if is_transposed { rows } else { columns },
            batch_step: rows * columns,
        }
    }

    /// Of every matrix in the batch, in bytes.
    fn alignment(&self) -> u32 {
        let bytes = self.values.element.bytes();
        1 << ((self.row_step * bytes) | (self.batch_step * bytes) | self.values.at.alignment())
            .trailing_zeros()
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Activation {
    Relu,
    /// By tanh. It may keep its input.
    Gelu(Option<Slice>),
}

/// `result = activation(left * right + addend + bias)`.
#[derive(Clone, Copy)]
pub(crate) struct Gemm {
    /// The batch, rows, depth and columns.
    pub sizes: [usize; 4],
    /// The two operands, and the result.
    pub matrices: [Matrices; 3],
    /// Whether float32 operands may be rounded to TF32.
    pub precision: Precision,
    /// It lies as the result does, and may be that.
    pub addend: Option<Slice>,
    pub bias: Option<Slice>,
    pub activation: Option<Activation>,
}

impl Gemm {
    pub fn new(sizes: [usize; 4], matrices: [Matrices; 3], precision: Precision) -> Self {
        let precision = match precision {
            _ if matrices[0].values.is_bf16() => Precision::Bf16,
            Precision::Tf32 => Precision::Tf32,
            _ => Precision::F32,
        };
        Self { sizes, matrices, precision, addend: None, bias: None, activation: None }
    }

    fn kept(&self) -> Option<Slice> {
        if let Some(Activation::Gelu(kept)) = self.activation { kept } else { None }
    }

    fn epilogue(&self) -> cublasLtEpilogue_t {
        use cublasLtEpilogue_t::*;
        let [without_bias, with_bias] = match self.activation {
            None => [CUBLASLT_EPILOGUE_DEFAULT, CUBLASLT_EPILOGUE_BIAS],
            Some(Activation::Relu) => [CUBLASLT_EPILOGUE_RELU, CUBLASLT_EPILOGUE_RELU_BIAS],
            Some(Activation::Gelu(None)) => [CUBLASLT_EPILOGUE_GELU, CUBLASLT_EPILOGUE_GELU_BIAS],
            Some(Activation::Gelu(_)) => {
                [CUBLASLT_EPILOGUE_GELU_AUX, CUBLASLT_EPILOGUE_GELU_AUX_BIAS]
            }
        };
        if self.bias.is_some() { with_bias } else { without_bias }
    }

    /// Of the operands, the addend and the result.
    fn alignments(&self) -> [u32; 4] {
        let [left, right, result] = self.matrices.map(|it| it.alignment());
        [left, right, self.addend.map_or(result, |it| result.min(it.alignment() as u32)), result]
    }

    /// All that the choice of an algorithm depends on.
    fn key(&self) -> String {
        let matrices = self
            .matrices
            .map(|it| (it.values.element, it.is_transposed, it.row_step, it.batch_step));
        let extras = [self.bias, self.kept()].map(|it| it.map(Slice::alignment));
        format!(
            "{:?}",
            (self.sizes, matrices, self.precision, self.epilogue(), self.alignments(), extras)
        )
    }

    pub fn cost(&self) -> Cost {
        let [batch, rows, depth, columns] = self.sizes;
        let counts = [rows * depth, depth * columns, rows * columns];
        let [left, right, result] =
            [0, 1, 2].map(|nth| batch * counts[nth] * self.matrices[nth].values.element.bytes());
        let read =
            left + right + self.addend.map_or(0, |_| result) + self.bias.map_or(0, |it| it.bytes);
        let (kind, written) = (
            format!("cuBLAS matmul, {}", self.precision),
            result + self.kept().map_or(0, |it| it.bytes),
        );
        Cost { flops: 2 * batch * rows * depth * columns, ..Cost::new(&kind, read, written) }
    }
}

/// cuBLAS is column-major, so it is asked for the transposed matmul: right times left.
struct Descriptors {
    matmul: cublasLtMatmulDesc_t,
    /// Of the left operand, the right one and the result.
    layouts: [cublasLtMatrixLayout_t; 3],
    preference: cublasLtMatmulPreference_t,
}

/// Sets an attribute to a value, which has the type that the header gives it.
macro_rules! set {
    ($function:ident($descriptor:expr, $name:expr, $value:expr)) => {{
        let value = $value;
        call!($function($descriptor, $name, from_ref(&value).cast(), size_of_val(&value)))?
    }};
}

impl Descriptors {
    fn new(gemm: &Gemm, bases: &Bases) -> Result<Self> {
        use {
            cublasLtMatmulDescAttributes_t::*, cublasLtMatrixLayoutAttribute_t::*,
            cublasOperation_t::*,
        };
        let [batch, rows, depth, columns] = gemm.sizes;
        let mut it = Self { matmul: null_mut(), layouts: [null_mut(); 3], preference: null_mut() };
        let arithmetic = match gemm.precision {
            Precision::Tf32 => cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => cublasComputeType_t::CUBLAS_COMPUTE_32F,
        };
        let turn =
            |nth: usize| if gemm.matrices[nth].is_transposed { CUBLAS_OP_T } else { CUBLAS_OP_N };
        // SAFETY: each descriptor is made before it is set, and each value is copied at once.
        unsafe {
            call!(cublasLtMatmulDescCreate(&mut it.matmul, arithmetic, cudaDataType::CUDA_R_32F))?;
            set!(cublasLtMatmulDescSetAttribute(it.matmul, CUBLASLT_MATMUL_DESC_TRANSA, turn(1)));
            set!(cublasLtMatmulDescSetAttribute(it.matmul, CUBLASLT_MATMUL_DESC_TRANSB, turn(0)));
            set!(cublasLtMatmulDescSetAttribute(
                it.matmul,
                CUBLASLT_MATMUL_DESC_EPILOGUE,
                gemm.epilogue()
            ));
            if let Some(bias) = gemm.bias {
                set!(cublasLtMatmulDescSetAttribute(
                    it.matmul,
                    CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                    bias.address(bases)
                ));
            }
            if let Some(kept) = gemm.kept() {
                set!(cublasLtMatmulDescSetAttribute(
                    it.matmul,
                    CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER,
                    kept.address(bases)
                ));
                set!(cublasLtMatmulDescSetAttribute(
                    it.matmul,
                    CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD,
                    columns as i64
                ));
            }
            let shapes = [[rows, depth], [depth, columns], [rows, columns]];
            for ((layout, matrices), [rows, columns]) in
                it.layouts.iter_mut().zip(gemm.matrices).zip(shapes)
            {
                let element = if matrices.values.is_bf16() {
                    cudaDataType::CUDA_R_16BF
                } else {
                    cudaDataType::CUDA_R_32F
                };
                let [along, across] =
                    if matrices.is_transposed { [rows, columns] } else { [columns, rows] };
                call!(cublasLtMatrixLayoutCreate(
                    layout,
                    element,
                    along as u64,
                    across as u64,
                    matrices.row_step as i64
                ))?;
                if batch > 1 {
                    set!(cublasLtMatrixLayoutSetAttribute(
                        *layout,
                        CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                        int(batch)?
                    ));
                    set!(cublasLtMatrixLayoutSetAttribute(
                        *layout,
                        CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                        matrices.batch_step as i64
                    ));
                }
            }
        }
        Ok(it)
    }
}

impl Drop for Descriptors {
    fn drop(&mut self) {
        // SAFETY: each is ours.
        unsafe {
            self.layouts
                .into_iter()
                .filter(|it| !it.is_null())
                .for_each(|it| _ = cublasLtMatrixLayoutDestroy(it));
            _ = (!self.matmul.is_null()).then(|| cublasLtMatmulDescDestroy(self.matmul));
            _ = (!self.preference.is_null())
                .then(|| cublasLtMatmulPreferenceDestroy(self.preference));
        }
    }
}

pub(crate) struct Blas {
    handle: cublasLtHandle_t,
    workspace: Memory,
    chosen: RefCell<HashMap<String, Option<cublasLtMatmulAlgo_t>>>,
}

impl Blas {
    pub fn new() -> Result<Self> {
        let (workspace, mut handle) = (Memory::new(WORKSPACE)?, null_mut());
        // SAFETY: it writes one handle.
        unsafe { call!(cublasLtCreate(&mut handle)) }?;
        Ok(Self { handle, workspace, chosen: RefCell::default() })
    }

    /// Only a matmul for which this has said yes may be enqueued.
    pub fn supports(&self, gemm: &Gemm, limits: &Limits) -> Result<bool> {
        let (mut chosen, key) = (self.chosen.borrow_mut(), gemm.key());
        if !chosen.contains_key(&key) {
            chosen.insert(
                key.clone(),
                loading("loading the heuristics of cuBLAS", limits, || self.find(gemm))?,
            );
        }
        Ok(chosen[&key].is_some())
    }

    fn find(&self, gemm: &Gemm) -> Result<Option<cublasLtMatmulAlgo_t>> {
        use cublasLtMatmulPreferenceAttributes_t::*;
        // The heuristics look only at how a bias is aligned, so any memory will do.
        let anywhere = self.workspace.address;
        let mut it = Descriptors::new(
            gemm,
            &Bases { arena: anywhere, scratch: anywhere, grads: anywhere, era: 0 },
        )?;
        let names = [
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ];
        // Parts of a sum are joined in a pass of their own, in float32, and never by atomics.
        let joining = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        // SAFETY: the descriptors are live, zeros are a valid result, and one is asked for.
        unsafe {
            call!(cublasLtMatmulPreferenceCreate(&mut it.preference))?;
            set!(cublasLtMatmulPreferenceSetAttribute(
                it.preference,
                CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                WORKSPACE as u64
            ));
            set!(cublasLtMatmulPreferenceSetAttribute(
                it.preference,
                CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                joining
            ));
            for (name, bytes) in names.into_iter().zip(gemm.alignments()) {
                set!(cublasLtMatmulPreferenceSetAttribute(it.preference, name, bytes));
            }
            let ([left, right, result], mut best, mut count) =
                (it.layouts, zeroed::<cublasLtMatmulHeuristicResult_t>(), 0);
            let status = cublasLtMatmulAlgoGetHeuristic(
                self.handle,
                it.matmul,
                right,
                left,
                result,
                result,
                it.preference,
                1,
                &mut best,
                &mut count,
            );
            if status.is_unsupported() {
                return Ok(None);
            }
            status
                .check("cublasLtMatmulAlgoGetHeuristic")
                .map(|()| (count > 0).then_some(best.algo))
        }
    }

    pub fn enqueue(&self, gemm: &Gemm, stream: &Stream, bases: &Bases) -> Result<()> {
        let (it, algorithm) = (
            Descriptors::new(gemm, bases)?,
            self.chosen.borrow()[&gemm.key()].expect("it is supported"),
        );
        let [left, right, result] = gemm.matrices.map(|it| it.values.at.pointer(bases));
        let (addend, share) = gemm.addend.map_or((result, 0f32), |it| (it.pointer(bases), 1.0));
        // SAFETY: the descriptors and the two scalars are read at once, and all else is on the device.
        unsafe {
            call!(cublasLtMatmul(
                self.handle,
                it.matmul,
                from_ref(&1f32).cast(),
                right,
                it.layouts[1],
                left,
                it.layouts[0],
                from_ref(&share).cast(),
                addend,
                it.layouts[2],
                result,
                it.layouts[2],
                &algorithm,
                self.workspace.address as *mut _,
                WORKSPACE,
                stream.0.cast(),
            ))
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        unsafe { cublasLtDestroy(self.handle) };
    }
}

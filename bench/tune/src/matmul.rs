//! The small matrix product that lies between timed calls, as one does in a model and in `compare.py`.

use std::sync::Arc;

use anyhow::{Result, ensure};
use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig, sys};
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr};
use mvn_runtime::half::bf16;

const ROWS: usize = 64;
const WIDTH: usize = 1024;

/// Without this, cuBLAS would allocate during a capture.
const WORKSPACE_BYTES: usize = 32 << 20;

pub struct Matmul {
    blas: CudaBlas,
    weights: CudaSlice<bf16>,
    input: CudaSlice<bf16>,
    output: CudaSlice<bf16>,
    _workspace: CudaSlice<u8>,
}

impl Matmul {
    pub fn new(stream: &Arc<CudaStream>) -> Result<Self> {
        // SAFETY: loading cuBLAS runs only its own initializers.
        ensure!(unsafe { sys::is_culib_present() }, "cuBLAS is not on the library path; PyTorch's wheels bring one");
        let (blas, workspace) = (CudaBlas::new(stream.clone())?, stream.alloc_zeros(WORKSPACE_BYTES)?);
        let address = workspace.device_ptr(stream).0;
        // SAFETY: the workspace lives as long as the handle.
        unsafe { sys::cublasSetWorkspace_v2(*blas.handle(), address as *mut _, WORKSPACE_BYTES) }.result()?;
        let matrix = |rows: usize| stream.alloc_zeros(rows * WIDTH);
        Ok(Self { blas, weights: matrix(WIDTH)?, input: matrix(ROWS)?, output: matrix(ROWS)?, _workspace: workspace })
    }

    pub fn queue(&mut self) -> Result<()> {
        let (width, alpha, beta) = (WIDTH as i32, bf16::ONE, bf16::ZERO);
        let config = GemmConfig {
            transa: CUBLAS_OP_N,
            transb: CUBLAS_OP_N,
            m: width,
            n: ROWS as i32,
            k: width,
            alpha,
            lda: width,
            ldb: width,
            beta,
            ldc: width,
        };
        // SAFETY: the three matrices have these shapes.
        Ok(unsafe { self.blas.gemm(config, &self.weights, &self.input, &mut self.output) }?)
    }
}

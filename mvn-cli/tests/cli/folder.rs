//! A scratch folder in which the binary runs, and the files in it.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use mvn_runtime::float8::{F8E4M3, F8E5M2};
use mvn_runtime::half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

pub fn binary() -> PathBuf {
    let path = std::env::var_os("MVNORM").unwrap_or_else(|| env!("CARGO_BIN_EXE_mvnorm").into());
    std::path::absolute(path).unwrap()
}

pub struct Folder(tempfile::TempDir);

pub struct Printed {
    pub stdout: String,
    pub stderr: String,
}

/// A tensor that was read back.
#[derive(Debug, PartialEq)]
pub struct Saved {
    pub dtype: String,
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

impl Saved {
    #[track_caller]
    pub fn assert(&self, dtype: &str, shape: &[usize], values: &[f64]) {
        assert_eq!((self.dtype.as_str(), &self.shape[..], self.values.len()), (dtype, shape, values.len()));
        let is_close = |(got, want): (&f64, &f64)| (got - want).abs() <= 1e-5 * want.abs().max(1.0);
        assert!(self.values.iter().zip(values).all(is_close), "{:?} is not {values:?}", self.values);
    }
}

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn names(&self) -> Vec<String> {
        let name = |entry: std::io::Result<fs::DirEntry>| entry.unwrap().file_name().into_string().unwrap();
        let mut names: Vec<_> = fs::read_dir(&self.0).unwrap().map(name).collect();
        names.sort();
        names
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(binary());
        // As in a shell, what stands between single quotes is one word.
        let parts = line.split('\'').enumerate();
        let words = parts
            .flat_map(|(number, part)| if number % 2 == 1 { vec![part] } else { part.split_whitespace().collect() });
        command.args(words).current_dir(&self.0);
        command
    }

    #[track_caller]
    pub fn ok(&self, line: &str) -> Printed {
        let output = self.command(line).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{line}: {}\n{stdout}{stderr}", output.status);
        Printed { stdout, stderr }
    }

    #[track_caller]
    pub fn fails(&self, line: &str, message: &str) {
        assert_fails(&mut self.command(line), message);
    }

    pub fn write(&self, name: &str, bytes: &[u8]) {
        fs::write(self.path(name), bytes).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn save(&self, file: &str, tensors: &[(&str, Dtype, &[usize], &[f64])]) {
        let encoded = |dtype, value: f64| match dtype {
            Dtype::F16 => f16::from_f64(value).to_le_bytes().to_vec(),
            Dtype::BF16 => bf16::from_f64(value).to_le_bytes().to_vec(),
            Dtype::F32 => (value as f32).to_le_bytes().to_vec(),
            Dtype::F64 => value.to_le_bytes().to_vec(),
            _ => (value as i64).to_le_bytes()[..dtype.bitsize() / 8].to_vec(),
        };
        let bytes = tensors.iter().map(|&(_, dtype, _, values)| values.iter().flat_map(move |&v| encoded(dtype, v)));
        let bytes: Vec<Vec<u8>> = bytes.map(Iterator::collect).collect();
        let views = tensors.iter().zip(&bytes);
        let views = views
            .map(|(&(name, dtype, shape, _), bytes)| (name, TensorView::new(dtype, shape.to_vec(), bytes).unwrap()));
        self.write(file, &safetensors::serialize(views, None).unwrap());
    }

    pub fn tensor_names(&self, file: &str) -> String {
        let bytes = self.read(file);
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        let mut names = tensors.names();
        names.sort();
        names.join(" ")
    }

    pub fn tensor(&self, file: &str, name: &str) -> Saved {
        let bytes = self.read(file);
        let view = SafeTensors::deserialize(&bytes).unwrap().tensor(name).unwrap();
        let decoded = |bytes: &[u8]| match view.dtype() {
            Dtype::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f64(),
            Dtype::BF16 => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f64(),
            Dtype::F32 => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
            Dtype::F8_E4M3 => F8E4M3::from_bits(bytes[0]).to_f64(),
            Dtype::F8_E5M2 => F8E5M2::from_bits(bytes[0]).to_f64(),
            Dtype::I8 => bytes[0].cast_signed().into(),
            _ => bytemuck::pod_read_unaligned(bytes),
        };
        let values = view.data().chunks(view.dtype().bitsize() / 8).map(decoded).collect();
        Saved { dtype: view.dtype().to_string(), shape: view.shape().to_vec(), values }
    }

    pub fn array(&self, file: &str) -> Saved {
        let bytes = self.read(file);
        let array = npyz::NpyFile::new(&bytes[..]).unwrap();
        assert_eq!(array.order(), npyz::Order::C);
        let (dtype, shape) = (array.dtype().descr(), array.shape().iter().map(|&size| size as usize).collect());
        let values = match dtype.as_str() {
            "'<f2'" => array.into_vec().unwrap().into_iter().map(f16::to_f64).collect(),
            "'<f4'" => array.into_vec::<f32>().unwrap().into_iter().map(f64::from).collect(),
            _ => array.into_vec().unwrap(),
        };
        Saved { dtype: dtype.replace('\'', ""), shape, values }
    }
}

/// A .npy file, whose header may lie.
pub fn npy(descr: &str, fortran_order: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let order = if fortran_order { "True" } else { "False" };
    let header = format!("{:117}\n", format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': {shape}, }}"));
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

/// The command exits in an orderly way, with one message that holds `message`.
#[track_caller]
pub fn assert_fails(command: &mut Command, message: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    let is_one_message = match output.status.code() {
        Some(1) => stderr.lines().count() == 1,
        // The argument parser adds a line of usage.
        Some(2) => true,
        _ => false,
    };
    let is_clear = stderr.starts_with("error: ") && stderr.contains(message);
    assert!(is_one_message && is_clear && output.stdout.is_empty(), "{command:?}: {}\n{stderr}", output.status);
}

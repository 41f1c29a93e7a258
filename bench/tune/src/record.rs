//! The times that `search` measures, as gzipped lines of JSON.

use std::fs::File;
use std::io::{BufReader, Write};
use std::path::Path;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::read::MultiGzDecoder;
use flate2::write::GzEncoder;
use mvn_codegen::{Gpu, Strategy};

use crate::suite::Case;

/// Times are in microseconds.
#[derive(serde::Deserialize, serde::Serialize)]
pub struct Record {
    pub gpu: Gpu,
    pub case: Case,
    pub copy: f32,
    /// The planner's choice.
    pub planned: Timing,
    /// Fastest first.
    pub timings: Vec<Timing>,
}

#[derive(Clone, serde::Deserialize, serde::Serialize)]
pub struct Timing {
    pub time: f32,
    pub strategy: Strategy,
}

/// Each record is compressed on its own, so a search that is cut short leaves a whole file.
pub fn append(path: &Path, record: &Record) -> Result<()> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    writeln!(encoder, "{}", serde_json::to_string(record)?)?;
    let file = File::options().create(true).append(true).open(path);
    Ok(file.with_context(|| format!("cannot write {}", path.display()))?.write_all(&encoder.finish()?)?)
}

pub fn load(path: &Path) -> Result<Vec<Record>> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    let records = serde_json::Deserializer::from_reader(BufReader::new(MultiGzDecoder::new(file))).into_iter();
    records.collect::<Result<_, _>>().with_context(|| format!("{} is not a file of `search --record`", path.display()))
}

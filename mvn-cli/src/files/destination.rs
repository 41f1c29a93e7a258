//! An output file, written whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::iter::successors;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;

use super::{npy, safetensors};
use crate::names::list;
use crate::tensor::{Form, Tensor};

/// As many as Linux follows in a row.
const MOST_LINKS: usize = 40;

pub struct Destination {
    path: PathBuf,
    format: Format,
}

#[derive(PartialEq)]
enum Format {
    Npy,
    Safetensors,
}

impl Destination {
    /// Fails now, not after the work, if the file cannot be made.
    pub fn new(path: &Path) -> Result<Self> {
        let format = match path.extension() {
            Some(extension) if extension.eq_ignore_ascii_case("npy") => Format::Npy,
            Some(extension) if extension.eq_ignore_ascii_case("safetensors") => Format::Safetensors,
            _ => bail!("cannot tell the format of {}; end its name with .npy or .safetensors", path.display()),
        };
        let destination = Self { path: path.to_owned(), format };
        destination.draft().with_context(|| destination.cannot_write())?;
        Ok(destination)
    }

    pub fn holds_every_result(&self) -> bool {
        self.format == Format::Safetensors
    }

    /// Refuses results that the format cannot hold.
    pub fn accepts(&self, results: &[(&str, &Form)]) -> Result<()> {
        if let ([(first, form), others @ ..], Format::Npy) = (results, &self.format) {
            npy::descr(form.dtype())?;
            let others = list(others.iter().map(|&(name, _)| name));
            ensure!(others.is_empty(), "a .npy file holds {first} alone; write a .safetensors file to keep {others}");
        }
        Ok(())
    }

    pub fn write(&self, results: Vec<(&str, &Tensor)>) -> Result<()> {
        self.replace(results).with_context(|| self.cannot_write())
    }

    fn replace(&self, results: Vec<(&str, &Tensor)>) -> Result<()> {
        // A limit on file sizes then gives an error, as a full disk does, and does not kill the process.
        #[cfg(unix)]
        signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Default::default())?;

        let (draft, target) = self.draft()?;
        let mut writer = BufWriter::new(draft.as_file());
        match self.format {
            Format::Npy => npy::write(&mut writer, results[0].1)?,
            Format::Safetensors => safetensors::write(&mut writer, results)?,
        }
        writer.flush()?;
        drop(writer);
        // Some file systems report a full disk only now.
        draft.as_file().sync_all()?;
        Ok(draft.persist(target).map(drop).map_err(io::Error::from)?)
    }

    /// An empty file that is deleted unless it is renamed, and the path to rename it to.
    fn draft(&self) -> Result<(NamedTempFile, PathBuf)> {
        // A link stays, and the file behind it is replaced or made.
        let follow = |path: &PathBuf| fs::read_link(path).ok().map(|link| path.with_file_name(link));
        let behind = successors(Some(self.path.clone()), follow).take(MOST_LINKS).find(|path| !path.is_symlink());
        let behind = behind.context("its links lead to no file")?;
        let target = fs::canonicalize(&behind).or_else(|_| std::path::absolute(&behind))?;
        let existing = fs::metadata(&target).ok();
        ensure!(existing.as_ref().is_none_or(fs::Metadata::is_file), "it is not a regular file");
        let folder = target.parent().context("it is in no folder")?;
        // Made here to get the usual permissions, not a temporary file's.
        let draft = tempfile::Builder::new().prefix(".mvnorm-").make_in(folder, |path| {
            #[cfg(unix)]
            super::interrupt::delete_on_interrupt(path)?;
            File::create_new(path)
        })?;
        if let Some(existing) = existing {
            ensure!(!existing.permissions().readonly(), "it is read-only");
            draft.as_file().set_permissions(existing.permissions())?;
        }
        Ok((draft, target))
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}

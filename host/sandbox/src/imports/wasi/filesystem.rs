//! The granted paths, read-only, by the names that the config gives them. Links are followed, and
//! never seen.

use std::io::{
    ErrorKind, {self},
};
use std::path::{Component, Path};

use trainer_core::Key;
use wasmtime::Result;

use super::file_types::{
    Advice, DescriptorFlags, Entry, ErrorCode, FileType, MetadataHash, OpenFlags, PathFlags, Stat,
};
use super::streams::PIECE;
use super::{Handle, Held, Interface, wrong_sort};
use crate::bindings::trainer::plugin::host::{Host, Level};
use crate::files::{FileKind, Found};
use crate::imports::Context;

/// The path of the one folder that a guest starts with. It stands for both the config's folder and
/// the machine's root, since a guest's library makes `data/a` and `/data/a` into the same call.
const ROOT: &str = "";

type Filed<T> = Result<Result<T, ErrorCode>>;

impl Context {
    fn descriptor(&mut self, descriptor: &Held) -> Result<(String, bool)> {
        match self.held(descriptor)? {
            Handle::Descriptor { path, is_folder } => Ok((path.clone(), *is_folder)),
            _ => wrong_sort(),
        }
    }

    /// The granted path that `name` stands for inside `folder`, and what is there.
    fn look_up(&mut self, folder: &str, name: &str) -> io::Result<(String, Found)> {
        let mut stat = |path: String| {
            self.call.clock.excluding(|| self.files.stat(&path)).map(|found| (path, found))
        };
        if folder != ROOT {
            return stat(inside(folder, name));
        }
        let is_denied = |error: &io::Error| error.kind() == ErrorKind::PermissionDenied;
        stat(format!("./{name}")).or_else(|relative| {
            let absolute = stat(format!("/{name}"));
            absolute.map_err(|absolute| if is_denied(&relative) { absolute } else { relative })
        })
    }

    fn stat_at(&mut self, folder: &str, name: &str) -> Result<Stat, ErrorCode> {
        let (_, found) = self.look_up(folder, name)?;
        Ok(described(&found))
    }

    fn open_at(&mut self, folder: &str, name: &str, only_a_folder: bool) -> Filed<Held> {
        let found = self.look_up(folder, name);
        self.call.file_error = found.as_ref().err().map(io::Error::kind);
        let (path, found) = match found {
            Ok(found) => found,
            Err(error) => {
                // The guest learns only a code, so its report would lack the advice.
                self.call.unopened = Some(format!("{name}: {error}"));
                self.warn_of_denial(name, &error);
                return Ok(Err(error.into()));
            }
        };
        Ok(match (found.kind == FileKind::Folder, found.kind) {
            (false, _) if only_a_folder => Err(ErrorCode::NotDirectory),
            (_, FileKind::Other) => Err(ErrorCode::Unsupported),
            (is_folder, _) => Ok(self.hand_out(Handle::Descriptor { path, is_folder })?),
        })
    }

    fn list(&mut self, folder: String) -> Filed<Held> {
        let names = match self.file_call(|files| files.entries(&folder)) {
            Ok(names) => names,
            Err(error) => return Ok(Err(error.into())),
        };
        let bytes = names.iter().map(|name| size_of::<String>() + name.len()).sum();
        self.hand_out(Handle::Listing { folder, names: names.into_iter(), bytes }).map(Ok)
    }

    fn next_entry(&mut self, listing: &Held) -> Filed<Option<Entry>> {
        let Handle::Listing { folder, names, .. } = self.held(listing)? else {
            return wrong_sort();
        };
        let (folder, name) = (folder.clone(), names.next());
        let Some(name) = name else { return Ok(Ok(None)) };
        let found = self.look_up(&folder, &name);
        let found = found.inspect_err(|error| self.warn_of_denial(&inside(&folder, &name), error));
        let file_type = found.map_or(FileType::Unknown, |(_, found)| described(&found).file_type);
        Ok(Ok(Some(Entry { file_type, name })))
    }

    /// Once per instance. Python's `glob` and `os.walk` silently ignore what is denied, and a run
    /// would train on only part of its data.
    fn warn_of_denial(&mut self, path: &str, error: &io::Error) {
        let is_denial = error.kind() == ErrorKind::PermissionDenied;
        if is_denial && !std::mem::replace(&mut self.wasi.has_warned, true) {
            self.log(Level::Warn, format!("cannot read {path}: {error}"));
        }
    }
}

fn inside(folder: &str, name: &str) -> String {
    format!("{}/{name}", folder.trim_end_matches('/'))
}

fn described(found: &Found) -> Stat {
    match found.kind {
        FileKind::File => Stat::new(FileType::RegularFile, found.size),
        FileKind::Folder => Stat::new(FileType::Directory, 0),
        FileKind::Other => Stat::new(FileType::Unknown, 0),
    }
}

/// Stands in for an inode's number, which differs between copies of the same data.
fn identity(folder: &str, name: &str) -> Filed<MetadataHash> {
    let path = Path::new(folder).join(name);
    let parts =
        path.components().filter(|it| !matches!(it, Component::RootDir | Component::CurDir));
    let key = parts.fold(Key(0), |key, part| key.named(&part.as_os_str().to_string_lossy()));
    Ok(Ok(MetadataHash { lower: key.bits(0), upper: key.bits(1) }))
}

pub(super) fn preopens(it: &mut Interface) -> Result<()> {
    it.define("get-directories", |it, ()| {
        let root = it.hand_out(Handle::Descriptor { path: ROOT.into(), is_folder: true })?;
        Ok(vec![(root, "/")])
    })
}

pub(super) fn types(it: &mut Interface) -> Result<()> {
    opening(it)?;
    reading(it)?;
    describing(it)
}

fn opening(it: &mut Interface) -> Result<()> {
    type Request = (Held, PathFlags, String, OpenFlags, DescriptorFlags);
    it.define("[method]descriptor.open-at", |it, (folder, _, name, how, access): Request| {
        let changes = how.intersects(OpenFlags::CREATE | OpenFlags::TRUNCATE);
        if changes || access.contains(DescriptorFlags::WRITE) {
            return Ok(Err(ErrorCode::ReadOnly));
        }
        let (folder, _) = it.descriptor(&folder)?;
        it.open_at(&folder, &name, how.contains(OpenFlags::DIRECTORY))
    })?;
    it.define("[method]descriptor.readlink-at", |it, (folder, name): (_, String)| {
        let (folder, _) = it.descriptor(&folder)?;
        Ok(it.stat_at(&folder, &name).and(Err::<String, _>(ErrorCode::Invalid)))
    })
}

fn reading(it: &mut Interface) -> Result<()> {
    it.define("[method]descriptor.read-via-stream", |it, (file, offset)| {
        match it.descriptor(&file)? {
            (_, true) => Ok(Err(ErrorCode::IsDirectory)),
            (path, false) => it.hand_out(Handle::Input { path, offset }).map(Ok),
        }
    })?;
    it.define("[method]descriptor.read", |it, (file, length, offset): (_, u64, u64)| {
        let ((path, _), length) = (it.descriptor(&file)?, length.min(PIECE) as usize);
        let read = it.file_call(|files| files.read(&path, offset, length));
        let with_end = read.map(|bytes| (bytes.len() < length, bytes));
        Filed::Ok(with_end.map(|(has_ended, bytes)| (bytes, has_ended)).map_err(Into::into))
    })?;
    it.define("[method]descriptor.read-directory", |it, (folder,)| {
        let (folder, _) = it.descriptor(&folder)?;
        it.list(folder)
    })?;
    it.define("[method]directory-entry-stream.read-directory-entry", |it, (listing,)| {
        it.next_entry(&listing)
    })?;
    it.define("[method]descriptor.advise", |_, _: (Held, u64, u64, Advice)| Filed::Ok(Ok(())))?;
    it.define("filesystem-error-code", |_, _: (Held,)| Ok(Some(ErrorCode::Io)))
}

fn describing(it: &mut Interface) -> Result<()> {
    it.define("[method]descriptor.get-flags", |_, _: (Held,)| {
        Filed::Ok(Ok(DescriptorFlags::READ))
    })?;
    it.define("[method]descriptor.get-type", |it, (descriptor,)| {
        let (_, is_folder) = it.descriptor(&descriptor)?;
        Filed::Ok(Ok(if is_folder { FileType::Directory } else { FileType::RegularFile }))
    })?;
    it.define("[method]descriptor.stat", |it, (descriptor,)| {
        match it.descriptor(&descriptor)? {
            (_, true) => Filed::Ok(Ok(Stat::new(FileType::Directory, 0))),
            (path, false) => {
                let found = it.file_call(|files| files.stat(&path));
                Ok(found.map(|found| described(&found)).map_err(Into::into))
            }
        }
    })?;
    it.define("[method]descriptor.stat-at", |it, (folder, _, name): (_, PathFlags, String)| {
        let (folder, _) = it.descriptor(&folder)?;
        Ok(it.stat_at(&folder, &name))
    })?;
    it.define("[method]descriptor.is-same-object", |it, (one, other)| {
        Ok(it.descriptor(&one)? == it.descriptor(&other)?)
    })?;
    it.define("[method]descriptor.metadata-hash", |it, (descriptor,)| {
        identity(&it.descriptor(&descriptor)?.0, "")
    })?;
    type Inside = (Held, PathFlags, String);
    it.define("[method]descriptor.metadata-hash-at", |it, (folder, _, name): Inside| {
        identity(&it.descriptor(&folder)?.0, &name)
    })
}

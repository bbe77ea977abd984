//! Finds a dataset's files, and skips hidden and system files.

use trainer_sdk::host::files::Metadata;
use trainer_sdk::prelude::*;

/// Only a symlink loop goes deeper.
const MAX_DEPTH: usize = 32;

/// Whether a name is one that systems and editors leave behind.
pub fn is_litter(name: &str) -> bool {
    let known = ["__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir", "_SUCCESS", "_temporary"];
    name.starts_with('.') || known.iter().any(|litter| name.eq_ignore_ascii_case(litter))
}

/// Whether a path ends in a dot and one of these, in any case.
pub fn has_extension(path: &str, extensions: &[&str]) -> bool {
    let path = path.to_ascii_lowercase();
    extensions.iter().any(|it| path.strip_suffix(it).is_some_and(|stem| stem.ends_with('.')))
}

/// Where a path in a config or a list leads, if relative ones start from `folder`.
pub fn within(folder: &str, path: &str) -> String {
    if path.starts_with('/') { path.to_owned() } else { files::join(folder, path) }
}

/// The path of `name` in `folder`, if it is there. In prediction, a config's names may be left over
/// from another set, so one that leads out of the folder is not followed.
pub fn found_in(folder: &str, name: &str) -> Option<String> {
    let stays = !name.starts_with('/') && name.split('/').all(|part| part != "..");
    Some(files::join(folder, name)).filter(|path| stays && files::stat(path).is_ok())
}

/// The folder that holds a file.
pub fn parent(path: &str) -> &str {
    path.rfind('/').map_or("", |slash| &path[..=slash])
}

/// The names in a folder that are not hidden or system files, in the order of their bytes, with
/// what each is.
pub fn children(folder: &str) -> Result<impl Iterator<Item = Result<(String, Metadata)>>> {
    let names = files::entries(folder)?.into_iter().filter(|name| !is_litter(name));
    Ok(names.map(move |name| {
        host::progress();
        files::stat(&files::join(folder, &name)).map(|found| (name, found))
    }))
}

/// Shows `visit` the path of every file in and below a folder.
pub fn walk(folder: &str, visit: &mut dyn FnMut(String, Metadata) -> Result<()>) -> Result<()> {
    descend(folder, 0, visit)
}

fn descend(
    folder: &str,
    depth: usize,
    visit: &mut dyn FnMut(String, Metadata) -> Result<()>,
) -> Result<()> {
    ensure!(
        depth <= MAX_DEPTH,
        "{folder} is over {MAX_DEPTH} folders deep; is there a symlink loop?"
    );
    children(folder)?.try_for_each(|child| {
        let (name, found) = child?;
        let path = files::join(folder, &name);
        if found.is_folder { descend(&path, depth + 1, visit) } else { visit(path, found) }
    })
}

/// The file at `path`, or else those in and below that folder which have one of the extensions.
/// A pattern gives that for each path that it matches.
pub fn files_at(path: &str, extensions: &[&str]) -> Result<Vec<String>> {
    let matched = match files::stat(path) {
        Ok(_) => vec![path.to_owned()],
        Err(error) => files::entries(path).map_err(|_| error)?,
    };
    let mut found = Vec::new();
    for each in matched {
        if each != path && each.rsplit('/').next().is_some_and(is_litter) {
            continue;
        }
        if !files::stat(&each)?.is_folder {
            found.push(each);
            continue;
        }
        walk(&each, &mut |path, _| {
            found.extend(has_extension(&path, extensions).then_some(path));
            Ok(())
        })?;
    }
    ensure!(!found.is_empty(), key = "path", "{path} has no .{} file", extensions.join(" or ."));
    Ok(found)
}

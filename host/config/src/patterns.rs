//! A `path` with `*`, `{000..127}` or `{a,b}` in it.

use std::fs;
use std::path::{Path, PathBuf};

use trainer_base::limits::{PATTERN_MATCHES, Time};
use trainer_base::watch::blocking;
use wildmatch::WildMatchPattern;

/// The paths that `pattern` matches, relative to `base` unless it is absolute. `None` for a plain
/// path, which includes any path that exists.
pub fn matches(base: &Path, pattern: &Path, limit: Time) -> Result<Option<Vec<PathBuf>>, String> {
    let activity = format!("looking for {}", pattern.display());
    let exists = |path: &Path| blocking(&*activity, limit, || base.join(path).exists());
    let folder = pattern.ancestors().find(|path| exists(path)).unwrap_or(Path::new(""));
    let rest = pattern.strip_prefix(folder).unwrap_or(pattern).to_string_lossy();
    if rest.contains("**") {
        return Err("`**` is not supported; a folder is read with all that is below it".into());
    }
    let choices = expand_braces(&rest)?;
    if choices == [&*rest] && !rest.contains('*') {
        return Ok(None);
    }

    let mut all = Vec::new();
    for choice in choices {
        let mut paths = vec![folder.to_owned()];
        for part in choice.split('/').filter(|part| !part.is_empty()) {
            let mut deeper = Vec::new();
            for path in paths {
                let names = blocking(&*activity, limit, || names_like(&base.join(&path), part))?;
                deeper.extend(names.into_iter().map(|name| path.join(name)));
                within_limit(all.len() + deeper.len())?;
            }
            paths = deeper;
        }
        // A shard that is missing from a range would otherwise go unnoticed.
        if paths.is_empty() {
            return Err(format!("nothing matches {}", base.join(folder).join(choice).display()));
        }
        all.extend(paths);
    }
    let mut seen = std::collections::HashSet::new();
    all.retain(|path| seen.insert(path.clone()));
    Ok(Some(all))
}

/// Sorted by bytes. As in a shell, `*` does not match hidden names.
fn names_like(folder: &Path, pattern: &str) -> Result<Vec<String>, String> {
    if !pattern.contains('*') {
        return Ok(Vec::from_iter(folder.join(pattern).exists().then(|| pattern.to_owned())));
    }
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let (matcher, mut names) = (WildMatchPattern::<'*', '\0'>::new(pattern), Vec::new());
    let unread = |error| format!("{}: {error}", folder.display());
    for entry in fs::read_dir(folder).map_err(unread)? {
        let name = entry.map_err(unread)?.file_name().to_string_lossy().into_owned();
        if matcher.matches(&name) && (pattern.starts_with('.') || !name.starts_with('.')) {
            names.push(name);
        }
    }
    names.sort_unstable();
    Ok(names)
}

fn within_limit(count: usize) -> Result<(), String> {
    let fits = count <= PATTERN_MATCHES;
    fits.then_some(()).ok_or_else(|| format!("it matches more than {PATTERN_MATCHES} paths"))
}

/// A range's numbers have as many digits as its first. Other braces are text.
fn expand_braces(mut pattern: &str) -> Result<Vec<String>, String> {
    let mut all = vec![String::new()];
    while let Some((before, rest)) = pattern.split_once('{')
        && let Some((inside, after)) = rest.split_once('}')
    {
        let ends = inside.split_once("..").and_then(|(first, last)| {
            Some((first.len(), first.parse::<usize>().ok()?, last.parse::<usize>().ok()?))
        });
        let choices: Vec<_> = match ends {
            Some((_, first, last)) if first > last => return Err(format!("{{{inside}}} is empty")),
            Some((digits, first, last)) => {
                within_limit(last - first)?;
                (first..=last).map(|number| format!("{number:0digits$}")).collect()
            }
            None if inside.contains(',') => inside.split(',').map(str::to_owned).collect(),
            None => vec![format!("{{{inside}}}")],
        };
        within_limit(all.len() * choices.len())?;
        let longer = |start| choices.iter().map(move |choice| format!("{start}{before}{choice}"));
        (all, pattern) = (all.iter().flat_map(longer).collect(), after);
    }
    Ok(all.into_iter().map(|start| start + pattern).collect())
}

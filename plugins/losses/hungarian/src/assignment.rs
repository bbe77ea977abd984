//! The linear assignment problem, by the Hungarian method with shortest augmenting paths.

use trainer_sdk::host;

/// A column of its own for each row, at the least total cost. `costs` are finite, and come a row
/// after another. There are no more rows than `columns`.
pub fn solve(costs: &[f64], columns: usize) -> Vec<usize> {
    let rows = costs.len() / columns.max(1);
    // Less these potentials, no cost of an assigned row is negative, and its own column's is 0.
    let (mut of_row, mut of_column) = (vec![0.0; rows], vec![0.0; columns]);
    let (mut column_of, mut row_of) = (vec![0; rows], vec![None; columns]);
    for new in 0..rows {
        // Dijkstra's search from the new row, through columns and their rows, to a free column.
        let (mut distances, mut reached_from) = (vec![f64::INFINITY; columns], vec![new; columns]);
        let (mut open, mut settled) = (Vec::from_iter(0..columns), Vec::new());
        let (mut row, mut distance) = (new, 0.0);
        let mut free = loop {
            let mut nearest = 0;
            for (at, &column) in open.iter().enumerate() {
                let through =
                    distance + costs[row * columns + column] - of_row[row] - of_column[column];
                if through < distances[column] {
                    (distances[column], reached_from[column]) = (through, row);
                }
                if distances[column] < distances[open[nearest]] {
                    nearest = at;
                }
            }
            let column = open.swap_remove(nearest);
            distance = distances[column];
            let Some(owner) = row_of[column] else { break column };
            settled.push((owner, column));
            row = owner;
        };

        of_row[new] += distance;
        for (owner, column) in settled {
            of_row[owner] += distance - distances[column];
            of_column[column] -= distance - distances[column];
        }
        // Each row on the path moves to the column that it reached, and so frees its own.
        loop {
            let row = reached_from[free];
            row_of[free] = Some(row);
            free = std::mem::replace(&mut column_of[row], free);
            if row == new {
                break;
            }
        }
        host::progress();
    }
    column_of
}

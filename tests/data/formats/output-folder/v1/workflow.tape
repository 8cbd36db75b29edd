versioner fixed :: tag {
  action checkout > dir { echo "$tag" > $dir/source }
  action repo_version > version { echo "$tag" > $version }
  action local_version > version date { echo "$tag" > $version; echo never > $date }
}
package tool :: .versioner=fixed .tag=r1 { cp source built }

task Count : tool < text=text.txt > out :: unit=(Unit: lines=-l words=-w) { echo $(wc $unit < $text) > $out }
task Gather < counts=$out@Count[Unit:*] > folder list {
  mkdir $folder; cat $counts > $folder/counts; echo $counts > $list
}
task Last < folder=@Gather list=@Gather > out { cat $folder/counts > $out }
task Unfinished :: rate=1 .resume=true { echo 1 > progress; false }
